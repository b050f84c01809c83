"""The first process of a pod, and the jobs that were left for nodes that were still queued."""
