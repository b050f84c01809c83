"""Decides which files a task sends from this machine to its nodes.

`scan` walks the workdir and the local file mounts, applies the ignore rules and hashes the files. The result is a
`Manifest`. Nothing here transfers a file.
"""
