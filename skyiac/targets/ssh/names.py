"""What the client and the plugin agree on."""

CLAIM = "skyiac:ssh:Claim"
REPLACED_BY = ("owner", "task", "nodes", "pool", "accelerators", "cpus", "memoryGb", "arch", "exclusive")
NO_ROOM = "The pool has no room: "
