"""Code that runs on shared hosts, with only the standard library of Python 3.8. `local` calls it in-process."""
