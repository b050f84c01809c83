"""What the clouds have in common: virtual machines from a catalog, reached by SSH."""
