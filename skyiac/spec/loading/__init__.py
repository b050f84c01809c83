"""Turns a file and the flags into validated tasks. Start at `load`.

It splits the file into tasks, rewrites old spellings, merges each task's layers, fills in variables, and validates the
result against `skyiac.spec.models`.
"""
