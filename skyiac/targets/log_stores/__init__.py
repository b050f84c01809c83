"""Where jobs' output is shipped to. A store need not be on the cloud that has the nodes."""
