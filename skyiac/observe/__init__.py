"""Reads the state of nodes and jobs, and follows their logs. Nothing here changes the state or a node."""
