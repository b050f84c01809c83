"""The Pulumi type of `ssh`, and the other constants that the client and the plugin share."""

RESERVATION = "skyiac:ssh:Claim"
REPLACED_BY = ("owner", "task", "nodes", "pool", "accelerators", "cpus", "memoryGb", "arch", "exclusive")
NO_CAPACITY = "The pool has no room: "
