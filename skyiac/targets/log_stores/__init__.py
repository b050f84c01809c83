"""The services that jobs' output is shipped to. A log store need not be on the cloud that has the nodes."""
