"""Code that runs on a pool's hosts, with only the standard library of Python 3.8."""
