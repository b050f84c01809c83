"""Remembers the state folders that this machine has used, so that `status` can look for costs in all of them."""

import os
from contextlib import suppress
from pathlib import Path

from skyiac import folders
from skyiac.names import digest
from skyiac.state.backend import Backend
from skyiac.state.store import FileStore

_PREFIX = "known-states"


def note(backend: Backend) -> None:
    if backend.folder and not backend.is_default:
        # Only a hint in `status` depends on this record.
        with suppress(OSError):
            key = f"{_PREFIX}/{digest(str(backend))[:16]}"
            FileStore(folders.ensure_home()).create(key, os.fsencode(backend.folder))


def on_this_machine() -> list[Backend]:
    """Returns the default state, and every other state folder that has been recorded."""
    noted = (Path(os.fsdecode(path)) for path in FileStore(folders.home()).read_all(_PREFIX).values())
    return [Backend(folder) for folder in dict.fromkeys([folders.home() / "state", *noted]) if folder.is_absolute()]
