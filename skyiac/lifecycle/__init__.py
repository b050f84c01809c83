"""Pure functions from an approval and a snapshot to each task's phase and the next actions."""
