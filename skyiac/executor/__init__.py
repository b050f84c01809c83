"""The client's side of the agent: it configures and upgrades nodes, syncs files, submits jobs and reads logs."""
