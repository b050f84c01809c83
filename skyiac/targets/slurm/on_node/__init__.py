"""Runs on login and compute nodes, with the standard library of Python 3.8."""
