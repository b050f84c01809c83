"""The processes that serve one client's connection."""
