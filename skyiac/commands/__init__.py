"""The commands as typed functions, one module for each command or group of commands.

These functions are the Python API. They report through the events that they pass to `emit`, and print nothing.
"""
