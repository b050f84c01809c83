"""The commands as typed functions, one module for each command or group of commands. They are the Python API.

They emit events and print nothing.
"""
