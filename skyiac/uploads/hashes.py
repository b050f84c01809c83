"""Caches file hashes between commands, so that an unchanged workdir is not read again."""

import hashlib
import json
import os
import time
from contextlib import suppress

from skyiac import folders
from skyiac.agent.node.paths import write_json
from skyiac.names import digest

# A file written this recently could be written again without its timestamps changing, so its hash is not cached.
_SETTLED_NANOSECONDS = 2 * 10**9

_BLOCK_BYTES = 1 << 16
PLAN_FILE_START = b'{\n "kind": "skyiac-plan",'

Stamp = tuple[int, int, int, int]


def stamp(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def hash_file(path: str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_unless_a_plan(path: str) -> str:
    """Returns the file's SHA-256, or an empty string for a plan file.

    It avoids Python's file objects, because creating one takes longer than reading a small file.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if (data := os.read(descriptor, _BLOCK_BYTES)).startswith(PLAN_FILE_START):
            return ""
        content = hashlib.sha256(data)
        while data := os.read(descriptor, _BLOCK_BYTES):
            content.update(data)
        return content.hexdigest()
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(descriptor)


class HashCache:
    def __init__(self, root: str) -> None:
        self._file = folders.cache() / "hashes" / f"{digest(root)[:32]}.json"
        self._old: dict[str, list[int | str]] = {}
        self._new: dict[str, list[int | str]] = {}
        self.misses = 0
        """The number of files that had to be read."""
        with suppress(OSError, ValueError):
            self._old = json.loads(self._file.read_bytes())

    def of(self, path: str, status: os.stat_result) -> str:
        """Returns the file's SHA-256, or an empty string for a plan file of any name.

        A plan file is never uploaded, because uploading it would change the plan that it holds.
        """
        known = self._old.get(path)
        if known and tuple(known[:-1]) == stamp(status):
            content = str(known[-1])
        else:
            content = _hash_unless_a_plan(path)
            self.misses += 1
        if time.time_ns() - status.st_ctime_ns > _SETTLED_NANOSECONDS:
            self._new[path] = [*stamp(status), content]
        return content

    def save(self) -> None:
        if self._new != self._old:
            # A cache that cannot be written costs only time.
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_json(str(self._file), self._new)
