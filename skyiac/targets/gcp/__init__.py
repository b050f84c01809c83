"""Compute Engine and TPU VMs, through pulumi-gcp. The REST API only looks up, observes, starts, stops and sweeps."""
