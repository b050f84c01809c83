"""The Pulumi types of `slurm`, and the inputs that force a replacement. The client and the plugin share them."""

ALLOCATION = "skyiac:slurm:Allocation"
FOLDER = "skyiac:slurm:Folder"
REPLACED_BY = ("owner", "task", "cluster", "clusterName", "workdir", "tmpdir", "image", "script")
