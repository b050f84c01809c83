"""Keeps the files that are being written to a MOUNT on the node's disk, with records that outlast the mount."""

from __future__ import annotations

import os
from typing import Iterator

from ..node.paths import read_json, remove, write_json
from ..protocol.wire import Message

FOLDER = "staged"
RETRY = "retry"
"""While a file of this name is in a mount's folder, the mount is asked to try its failed uploads again."""
_RECORD = ".json"


class StagedFile:
    """A local copy of a file's whole content. A record lies beside it for as long as the bucket lacks that content."""

    def __init__(self, path: str, record: Message | None = None) -> None:
        self.path, self._record = path, record
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    @classmethod
    def new(cls, folder: str) -> StagedFile:
        os.makedirs(os.path.join(folder, FOLDER), exist_ok=True)
        return cls(os.path.join(folder, FOLDER, os.urandom(8).hex()))

    @property
    def is_unsent(self) -> bool:
        return self._record is not None

    @property
    def has_failed(self) -> bool:
        return bool(self._record and self._record["has_failed"])

    def mark_unsent(self, name: str, *, has_failed: bool = False) -> None:
        if (record := {"name": name, "has_failed": has_failed}) != self._record:
            write_json(self.path + _RECORD, record)
            self._record = record

    def mark_sent(self) -> None:
        remove(self.path + _RECORD)
        self._record = None

    def discard(self) -> None:
        self.mark_sent()
        os.close(self.descriptor)
        remove(self.path)


def records(folder: str) -> dict[str, Message]:
    """Maps the path of each unsent file to its `name` in the mount, and whether its upload `has_failed`."""
    found = {path[: -len(_RECORD)]: read_json(path) for path in _paths(folder) if path.endswith(_RECORD)}
    return {path: record for path, record in found.items() if record}


def recover(folder: str) -> Iterator[tuple[str, StagedFile]]:
    """Yields what an earlier mount left unsent, by name, and deletes the copies that it had no more use for."""
    unsent = records(folder)
    for path in _paths(folder):
        if path in unsent:
            yield unsent[path]["name"], StagedFile(path, unsent[path])
        elif not path.endswith(_RECORD):
            remove(path)


def _paths(folder: str) -> list[str]:
    staged = os.path.join(folder, FOLDER)
    return [os.path.join(staged, name) for name in os.listdir(staged)] if os.path.isdir(staged) else []
