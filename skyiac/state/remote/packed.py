"""Folders in a store that has only objects: a compressed archive in parts, and a label that is written last.

So any number of files takes few requests, no more than one part is in memory, and a folder is whole or absent.
"""

import gzip
import hashlib
import io
import os
import shutil
import tarfile
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.record import Record
from skyiac.state.errors import damaged
from skyiac.state.ledger import parse_stored

PART_BYTES = 8 << 20
_LABEL = "folder.json"


class _Label(Record):
    format_version: int = 1
    id: str
    """Keeps apart the parts of several writers at once."""
    parts: list[str]
    """The SHA-256 of each."""


class _PartWriter(io.RawIOBase):
    def __init__(self, put: Callable[[int, bytes], object]) -> None:
        self._put, self._pending = put, bytearray()
        self.digests: list[str] = []

    def write(self, data: Any) -> int:
        self._pending += data
        if len(self._pending) >= PART_BYTES:
            self.end_part()
        return len(data)

    def end_part(self) -> None:
        part, self._pending = bytes(self._pending), bytearray()
        self._put(len(self.digests), part)
        self.digests.append(hashlib.sha256(part).hexdigest())


class PackedFolders(ABC):
    """The part of `Store` that deals with folders. The local copies go when the store does."""

    def __init__(self) -> None:
        self._copying = threading.Lock()

    @abstractmethod
    def read(self, key: str) -> bytes | None: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes, *, private: bool = False) -> bool: ...

    @abstractmethod
    def _delete_tree(self, key: str) -> None: ...

    def delete(self, key: str) -> None:
        # The label goes first, so that a deletion that is cut short leaves no folder with parts missing.
        self._delete_tree(f"{key}/{_LABEL}")
        self._delete_tree(key)

    def has_folder(self, key: str) -> bool:
        return self._label(key) is not None

    def folder(self, key: str) -> Path | None:
        if (label := self._label(key)) is None:
            return None
        with self._copying:
            if not (copy := Path(self._copies.name, label.id)).exists():
                self._fetch(key, label, copy)
        return copy

    @contextmanager
    def new_folder(self, key: str) -> Iterator[Path]:
        with self._copying:
            copy = Path(self._copies.name, os.urandom(8).hex())
        copy.mkdir()
        is_stored = False
        try:
            yield copy
            is_stored = not self.has_folder(key) and self._send(key, copy)
        finally:
            if not is_stored:
                shutil.rmtree(copy, ignore_errors=True)

    @cached_property
    def _copies(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="skyiac-state-")

    def _label(self, key: str) -> _Label | None:
        raw = self.read(f"{key}/{_LABEL}")
        label = None if raw is None else parse_stored(_Label.model_validate_json, raw, f"{key}/{_LABEL}")
        if label and not label.id.isalnum():  # it becomes a path
            raise damaged(key)
        return label

    def _send(self, key: str, folder: Path) -> bool:
        own = f"{key}/{folder.name}"
        parts = _PartWriter(lambda number, part: self.write(f"{own}/{number}", part))
        try:
            with (
                gzip.GzipFile(fileobj=parts, mode="wb", compresslevel=1) as packed,
                tarfile.open(fileobj=packed, mode="w|", dereference=True) as archive,
            ):
                for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                    archive.add(path, str(path.relative_to(folder)))
            parts.end_part()
        except BaseException:
            with suppress(SkyiacError):
                self._delete_tree(own)
            raise
        label = _Label(id=folder.name, parts=parts.digests)
        # A request whose answer was lost is repeated, and then finds its own label in the way.
        if self.create(f"{key}/{_LABEL}", label.model_dump_json().encode()) or self._label(key) == label:
            return True
        self._delete_tree(own)
        return False

    def _fetch(self, key: str, label: _Label, copy: Path) -> None:
        with tempfile.TemporaryFile(dir=copy.parent) as packed:
            for number, digest in enumerate(label.parts):
                part = self.read(f"{key}/{label.id}/{number}")
                if part is None or hashlib.sha256(part).hexdigest() != digest:
                    raise damaged(key)
                packed.write(part)
            packed.seek(0)
            aside = Path(tempfile.mkdtemp(dir=copy.parent))
            with tarfile.open(fileobj=packed, mode="r:gz") as archive:
                for member in archive:
                    path = Path(os.path.normpath(aside / member.name))
                    if not (member.isfile() and aside in path.parents and (content := archive.extractfile(member))):
                        raise damaged(key)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.touch(mode=member.mode & 0o777 | 0o600)
                    with path.open("wb") as file:
                        shutil.copyfileobj(content, file)
        aside.rename(copy)
