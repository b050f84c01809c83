"""Runs on those machines, with the standard library of Python 3.8. `local` uses it in place."""
