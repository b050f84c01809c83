"""Runs on the hosts, with the standard library of Python 3.8."""
