"""Nodes on this machine: each is a folder with its own home, Python environment and loopback address."""
