"""Reads what users write, with a file and line for everything that is wrong.

`models` says what each field may be, and `loading` turns files and flags into validated tasks. The modules at this
level are light, so that a command can use them without building the models: the YAML reader and its tree, the project,
the limits on input, and a few facts about a task that are stored or shown.
"""
