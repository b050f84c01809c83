"""Pods, through Pulumi's Kubernetes provider, with Kueue and GKE's Dynamic Workload Scheduler."""
