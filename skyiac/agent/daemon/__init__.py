"""The one process that stays on a node: the head's job queue, health checks and autostop, and the worker's side."""
