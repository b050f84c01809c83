"""Code that runs on login and compute nodes, with only the standard library of Python 3.8."""
