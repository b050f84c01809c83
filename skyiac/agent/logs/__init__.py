"""Stores job logs on the node, and ships them to a log store."""
