"""The Kubernetes target: runs a task's nodes as pods, through Pulumi's Kubernetes provider.

It supports Kueue and GKE's Dynamic Workload Scheduler (DWS). Pulumi creates the objects; observing them, exec and
cleanup go directly to the API server.
"""
