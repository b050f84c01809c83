"""The code that runs on nodes. It uses only the standard library of Python 3.8, and imports nothing else of skyiac.

The daemon is the one process that stays. A session serves one client connection, and a runner supervises one script.
Their state is in files (see `node/paths.py`), so any of them may die and be started again.
"""
