"""The node's record of its uploads, which tells them apart from what jobs have written."""

from __future__ import annotations

import os
import stat
from typing import Dict, NamedTuple

from ..node.files import FILE, LINK, Entry, sha256_of
from ..node.paths import NodeState, read_json, write_json

WRITTEN, FOUND, IN_STORAGE = "written", "found", "in storage"


class Upload(NamedTuple):
    kind: str
    mode: int
    content: str
    stamp: list[int] | None
    """The result of `stamp` when the file was last known to have this content."""
    origin: str = WRITTEN
    """A file that was FOUND in place may be a job's output that the user fetched, so only a WRITTEN one is deleted."""

    def is_of(self, entry: Entry) -> bool:
        return self.content == entry.content and self.mode == entry.mode and self.kind == entry.kind


Uploads = Dict[str, Upload]
"""The uploads, by their real paths."""


def read(state: NodeState) -> Uploads:
    return {target: Upload(*fields) for target, fields in read_json(state.uploaded, {}).items()}


def write(state: NodeState, uploads: Uploads) -> None:
    write_json(state.uploaded, uploads)


def stamp(path: str, root: int | None = None) -> list[int] | None:
    """Returns the metadata that shows a change to a file. `root` is a descriptor of / in another mount namespace."""
    try:
        status = os.lstat(path if root is None else path.lstrip("/"), dir_fd=root)
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode, status.st_ctime_ns]


def is_git_metadata(path: str) -> bool:
    """True for a path in the .git that tells a job its commit. A new commit alone does not change a job's files."""
    return "/.git/" in f"{path}/"


def is_untouched(upload: Upload, now: list[int] | None) -> bool:
    """True if the file's stamp is unchanged. A stamp from an earlier release has no ctime, and so is shorter."""
    return bool(now and upload.stamp and now[: len(upload.stamp)] == upload.stamp)


def holds(target: str, kind: str, content: str) -> bool:
    """True if the file or link has this content, whatever its dates and mode."""
    try:
        mode = os.lstat(target).st_mode
        if kind == LINK:
            return stat.S_ISLNK(mode) and os.readlink(target) == content
        if kind != FILE or not stat.S_ISREG(mode):
            return False
        with open(target, "rb", buffering=0) as file:
            return sha256_of(file) == content
    except OSError:
        return False


def is_intact(upload: Upload, target: str) -> bool:
    return is_untouched(upload, stamp(target)) or holds(target, upload.kind, upload.content)
