"""The one process that stays on a node: head, worker, job queue, health checks and autostop."""
