"""The command line: thin Typer commands that parse arguments, call `skyiac.commands` and print the result.

Each command imports its implementation only when it runs, so that `--help` loads none of them.
"""
