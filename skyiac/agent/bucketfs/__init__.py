"""The FUSE file system behind a MOUNT."""
