"""Slurm clusters: a task's nodes are one allocation, held by a batch job."""
