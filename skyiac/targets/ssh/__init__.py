"""Pools of hosts that are reached by SSH, and shared by claims on each host."""
