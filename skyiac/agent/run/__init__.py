"""The process that runs one `setup` or `run` script."""
