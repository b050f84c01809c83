"""The state folders that projects on this machine have used, so that `status` can look for bills in all of them."""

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
        with suppress(OSError):  # only a hint in `status` depends on it
            folders.home().mkdir(mode=0o700, parents=True, exist_ok=True)
            FileStore(folders.home()).create(f"{_PREFIX}/{digest(str(backend))[:16]}", os.fsencode(backend.folder))


def on_this_machine() -> list[Backend]:
    """With the default state."""
    noted = (Path(os.fsdecode(path)) for path in FileStore(folders.home()).read_all(_PREFIX).values())
    return [Backend(folder) for folder in dict.fromkeys([folders.home() / "state", *noted]) if folder.is_absolute()]
