"""Pure functions from a draft of a stack and a snapshot of it to a plan and an approval."""
