"""What the client and the plugin agree on."""

ALLOCATION = "skyiac:slurm:Allocation"
FOLDER = "skyiac:slurm:Folder"
REPLACED_BY = ("owner", "task", "cluster", "clusterName", "workdir", "tmpdir", "image", "script")
