"""Chooses where a task runs: ranks the targets' offers for its requests, and gives a reason for each rejection."""
