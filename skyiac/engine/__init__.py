"""Drives Pulumi: installs its CLI, runs previews and updates, and turns its events into skyiac's.

No Pulumi type leaves this package.
"""
