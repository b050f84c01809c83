"""Remembers, on this machine, every file that a command was given as a secret file, so that none is ever uploaded."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from skyiac import folders
from skyiac.agent.node.paths import read_json, write_json
from skyiac.errors import SkyiacError
from skyiac.names import digest
from skyiac.spec.limits import MAX_FILE_BYTES


class _Record(NamedTuple):
    path: str
    folder_inode: int
    """Together with the file's name, the inode identifies the file after its folder has been moved."""
    content: str | None
    """The SHA-256 of the file, which identifies copies and hard links."""


def remember_secret_file(file: str | os.PathLike[str]) -> None:
    """Records that `file` must never be uploaded.

    A link is recorded as well as its target, since an editor may put a plain file in the link's place.
    """
    if not os.path.isfile(file):  # a pipe is never uploaded, and a missing file is reported where it is read
        return
    link = os.path.join(os.path.realpath(os.path.dirname(file)), os.path.basename(file))
    try:
        for path in {link, os.path.realpath(file)}:
            record = _Record(path, os.stat(os.path.dirname(path)).st_ino, _content_of(path))
            if not (stored := _folder() / f"{digest(record)[:32]}.json").exists():
                folders.ensure_home()
                _folder().mkdir(mode=0o700, exist_ok=True)
                write_json(str(stored), record)
    except OSError as error:
        raise SkyiacError(
            f"Cannot record in {_folder()} that {file} must never be uploaded: {error.strerror}. "
            "Point SKYIAC_HOME at a writable folder."
        ) from error


class SecretFiles:
    """The files that must not be uploaded: those recorded on this machine, and the absolute paths in `others`."""

    def __init__(self, others: Iterable[Path] = ()) -> None:
        self._records = _read_records()
        given = {path for other in others for path in (str(other), os.path.realpath(other))}
        self.paths = {record.path for record in self._records} | given
        self._names = {os.path.basename(record.path) for record in self._records}
        self._places = {(record.folder_inode, os.path.basename(record.path)) for record in self._records}

    @cached_property
    def contents(self) -> set[str]:
        """The SHA-256 of each secret file, both when it was recorded and now."""
        return set(filter(None, [*(record.content for record in self._records), *map(_content_of, self.paths)]))

    def is_at(self, path: str) -> bool:
        """Whether the file at the absolute `path` is a secret file, even if its folder has been moved."""
        folder, _, name = path.rpartition("/")
        return path in self.paths or (name in self._names and (os.stat(f"{folder}/").st_ino, name) in self._places)


def _folder() -> Path:
    return folders.home() / "secret-files"


def _read_records() -> list[_Record]:
    records = []
    for file in _folder().glob("*.json"):
        try:
            records.append(_Record(*read_json(str(file))))
        except (OSError, ValueError, TypeError):
            raise SkyiacError(
                f"{file} named a secret file that must not be uploaded, and cannot be read. Delete it, and give "
                "that secret file to a command again."
            ) from None
    return records


def _content_of(path: str) -> str | None:
    """Returns the file's SHA-256, or None for a link or a file that is unreadable, too large or sets no value.

    An empty secret file must not match every other empty file.
    """
    with suppress(OSError):
        if os.path.isfile(path) and not os.path.islink(path) and os.path.getsize(path) <= MAX_FILE_BYTES:
            data = Path(path).read_bytes()
            return hashlib.sha256(data).hexdigest() if b"=" in data else None
    return None
