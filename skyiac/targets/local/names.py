"""The Pulumi types of `local`."""

NODE_TYPE = "skyiac:local:Node"
FOLDER_TYPE = "skyiac:local:Folder"
REPLACED_BY = ("owner", "folder", "python")
