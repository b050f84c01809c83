"""The `local` target: each node is a folder on this machine, with its own home, Python and loopback address."""
