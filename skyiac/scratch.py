"""Temporary folders. Each is locked while in use, so the next command can remove one that a killed client left."""

import atexit
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

_PREFIX = "skyiac-scratch-"
_IN_USE = "in-use"


def remove_abandoned() -> None:
    for marker in _markers(""):
        with suppress(OSError), marker.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(marker.parent)


def is_in_use(label: str) -> bool:
    for marker in _markers(label):
        try:
            with suppress(FileNotFoundError), marker.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _markers(label: str) -> Iterator[Path]:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}{label}*"):
        with suppress(FileNotFoundError):
            # Another user's marker could be a named pipe, and opening it would block for ever.
            if folder.lstat().st_uid == os.getuid():
                yield folder / _IN_USE


@contextmanager
def scratch_folder(label: str = "") -> Iterator[Path]:
    remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX + label) as name, Path(name, "new").open("wb") as file:
        # The marker is locked before it gets its name, so that no other process takes the folder for abandoned.
        fcntl.flock(file, fcntl.LOCK_SH)
        Path(name, "new").rename(Path(name, _IN_USE))
        yield Path(name)


def folder_until_exit() -> str:
    """Creates an empty folder that is removed when this process exits."""
    # The system may have cleaned its temporary folder while a long-lived controller was running.
    _process_folder().mkdir(mode=0o700, exist_ok=True)
    return tempfile.mkdtemp(dir=_process_folder())


@cache
def _process_folder() -> Path:
    until_exit = ExitStack()
    folder = until_exit.enter_context(scratch_folder())
    atexit.register(until_exit.close)
    return folder


@contextmanager
def in_use_marker(folder: Path) -> Iterator[IO[bytes]]:
    """Yields an open file that protects the scratch folder from removal for as long as any process has it open."""
    with (folder / _IN_USE).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield file
