"""Compute Engine and TPU VMs, through pulumi-gcp. The REST API only reads, starts, stops and deletes orphans."""
