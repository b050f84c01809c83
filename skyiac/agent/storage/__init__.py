"""Puts buckets, volumes and downloads in place before a script, and saves results after it."""
