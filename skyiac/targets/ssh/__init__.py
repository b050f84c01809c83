"""The `ssh` target: runs nodes on pools of SSH hosts.

Tasks and users share a host through reservations of its GPUs, CPUs and memory. In plans, messages and stored data a
reservation is called a claim.
"""
