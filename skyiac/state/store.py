"""The one small protocol that a state backend must meet, and its form on a file system."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Protocol

from skyiac.events import timed

_log = logging.getLogger(__name__)


class Store(Protocol):
    """Objects under keys with slashes. A reader sees an object whole or not at all.

    None and an empty list mean that nothing is there, never that the store did not answer. A write that fails raises
    an OSError.
    """

    def read(self, key: str) -> bytes | None: ...

    def read_all(self, prefix: str) -> dict[str, bytes]:
        """The objects directly under a key, by name, in as few round trips as can be."""

    def write(self, key: str, data: bytes) -> None: ...

    def create(self, key: str, data: bytes, *, private: bool = False) -> bool:
        """Writes unless the key exists. Of several writers at once, exactly one gets True."""

    def names(self, prefix: str) -> list[str]:
        """What lies directly under a key."""

    def keys(self, prefix: str) -> list[str]:
        """The whole keys of all objects under a key, at any depth."""

    def delete(self, key: str) -> None:
        """An object, or a key with all that is under it."""

    def has_folder(self, key: str) -> bool: ...

    def folder(self, key: str) -> Path | None:
        """What `new_folder` stored, as local files that last at least as long as this store."""

    def new_folder(self, key: str) -> AbstractContextManager[Path]:
        """A folder to fill. It is stored whole when the block ends well, unless the key exists by then."""

    def try_lock(self, key: str, note: bytes) -> AbstractContextManager[bool]:
        """Yields whether the lock was free. It ends with its holder, however that ends."""

    def lock_note(self, key: str) -> bytes | None:
        """The holder's note, or None if the lock is free."""

    def check_locks(self) -> None:
        """Raises LockLostError if a lock that was taken here has been lost. So does every write from then on."""

    def for_engine(self) -> dict[str, str]:
        """The variables that lead Pulumi to the same place."""


def log_lock_attempt(key: str, was_free: bool) -> None:
    _log.debug("Took the lock %s" if was_free else "The lock %s is busy", key)


class FileStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def read(self, key: str) -> bytes | None:
        try:
            with open(f"{self.root}/{key}", "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_all(self, prefix: str) -> dict[str, bytes]:
        found = {}
        with timed(_log, "Reading all of %s", prefix):
            for name in self.names(prefix):
                with suppress(IsADirectoryError):
                    if (data := self.read(f"{prefix}/{name}")) is not None:
                        found[name] = data
        return found

    def write(self, key: str, data: bytes, *, mode: int = 0o666) -> None:
        with self._written_aside(key, data, mode) as aside:
            aside.replace(self.root / key)

    def create(self, key: str, data: bytes, *, private: bool = False) -> bool:
        with self._written_aside(key, data, 0o600 if private else 0o666) as aside, suppress(FileExistsError):
            os.link(aside, self.root / key)
            return True
        return False

    def names(self, prefix: str) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.root / prefix) if not name.startswith("."))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def keys(self, prefix: str) -> list[str]:
        children = (f"{prefix}/{name}" for name in self.names(prefix))
        return sorted(key for child in children for key in (self.keys(child) if self.has_folder(child) else [child]))

    def delete(self, key: str) -> None:
        _delete(self.root / key)

    def has_folder(self, key: str) -> bool:
        return (self.root / key).is_dir()

    def folder(self, key: str) -> Path | None:
        return self.root / key if self.has_folder(key) else None

    @contextmanager
    def new_folder(self, key: str) -> Iterator[Path]:
        with self._aside(key) as aside:
            aside.mkdir()
            yield aside
            try:
                aside.rename(self.root / key)
            except OSError:
                if not self.folder(key):
                    raise

    @contextmanager
    def try_lock(self, key: str, note: bytes) -> Iterator[bool]:
        (self.root / key).parent.mkdir(parents=True, exist_ok=True)
        with open(self.root / key, "ab", buffering=0) as file:
            is_free = _flock(file.fileno(), fcntl.LOCK_EX)
            log_lock_attempt(key, is_free)
            if is_free:
                file.truncate(0)
                with suppress(OSError):  # a full disk must not keep `destroy` out
                    file.write(note)
            yield is_free

    def lock_note(self, key: str) -> bytes | None:
        try:
            with open(self.root / key, "rb") as file:
                return None if _flock(file.fileno(), fcntl.LOCK_SH) else file.read()
        except FileNotFoundError:
            return None

    def check_locks(self) -> None:
        """The kernel takes no lock away."""

    def for_engine(self) -> dict[str, str]:
        # Pulumi writes a file's metadata beside it in place. Cut short, that would keep it from reading the file.
        return {"PULUMI_BACKEND_URL": f"{self.root.as_uri()}?metadata=skip"}

    @contextmanager
    def _aside(self, key: str) -> Iterator[Path]:
        path = (self.root / key).with_name(f".{os.urandom(8).hex()}")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield path
        finally:
            _delete(path)

    @contextmanager
    def _written_aside(self, key: str, data: bytes, mode: int) -> Iterator[Path]:
        with timed(_log, "Writing %d bytes to %s", len(data), key), self._aside(key) as path:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            yield path


def _flock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
