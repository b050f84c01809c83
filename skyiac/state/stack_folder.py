"""The folder to which a stack belongs that was started outside a project, and how it is found after a move."""

import ctypes
import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from skyiac.record import Record
from skyiac.spec.project import Project
from skyiac.state.approval import Approval

KEY = "folder.json"

_AT_FDCWD, _STATX_BTIME, _STATX_BYTES, _BTIME_OFFSET = -100, 0x800, 256, 80


class StackFolder(Record):
    format_version: int = 1
    source: str
    """The absolute path of the stack's file. The stack belongs to the folder that holds it."""
    base: str
    """The absolute path at which the file's relative paths started."""
    folder_identity: str | None = None
    file_identity: str | None = None
    file_modified_ns: int | None = None
    project: str | None = None
    """The project that has since been started around the folder."""
    in_project: str | None = None
    """The folder, relative to that project's root."""
    added_by_init: tuple[str, ...] = ()
    """Files relative to that root. They stay out of the stack's uploads, or `init` would make its jobs run again."""

    @property
    def folder(self) -> Path:
        return Path(self.source).parent

    def at(self, source: Path, base: Path) -> "StackFolder":
        """The record for the stack's file as it is now."""
        modified = source.stat().st_mtime_ns if source.exists() else None
        facts = {"folder_identity": identity(source.parent), "file_identity": identity(source)}
        return self.model_copy(update={"source": str(source), "base": str(base), "file_modified_ns": modified, **facts})

    def find(self, near: Iterable[Path], is_worth_a_search: Callable[[], bool]) -> Path | None:
        """Where the folder is now, or None if it has gone.

        It looks below each of `near`. If that is worth listing folders for, it also looks beside the old place.
        """
        if self.folder_identity and identity(self.folder) != self.folder_identity:
            for candidate in self._candidates(near, is_worth_a_search):
                if identity(candidate) == self.folder_identity:
                    return candidate.resolve()
        return self.folder if os.path.isdir(self.folder) else None

    def _candidates(self, near: Iterable[Path], is_worth_a_search: Callable[[], bool]) -> Iterator[Path]:
        parts = self.folder.parts
        yield from (start.joinpath(*parts[cut:]) for start in near for cut in range(len(parts), 0, -1))
        for renamed in (self.folder, *self.folder.parents) if is_worth_a_search() else ():
            if renamed in (self.folder, Path(self.base)) or not os.path.isdir(renamed):
                with suppress(OSError):
                    yield from (sibling / self.folder.relative_to(renamed) for sibling in renamed.parent.iterdir())


def identity(path: Path) -> str | None:
    """Survives a rename and differs for a copy. An inode number alone will not do, as a new file soon reuses it."""
    try:
        status = path.stat()
    except OSError:
        return None
    born = getattr(status, "st_birthtime", None) or _birth_time(path)
    return f"{status.st_ino}-{born}" if born else None


def _birth_time(path: Path) -> int | None:
    """Python's `os.stat` does not report it on Linux."""
    statx, result = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result) != 0:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", result, _BTIME_OFFSET)
    return seconds * 10**9 + nanoseconds if struct.unpack_from("I", result)[0] & _STATX_BTIME else None


def after_move(path: str, old: Path, new: Path) -> str:
    """Where an absolute path leads now that the folder `old` is at `new`."""
    moved = os.path.normpath(new / os.path.relpath(path, old))
    has_moved = Path(path).is_relative_to(old) or (os.path.exists(moved) and not os.path.exists(path))
    return moved if has_moved else path


def as_seen_from(project: Project, approval: Approval) -> Approval:
    """The approval with its paths as they are now that the stack's folder has been moved, or has become a project's."""
    old, new = Path(approval.source).parent, project.stack_folder
    if new is None or not os.path.isabs(approval.base) or (new == old and not project.is_declared):
        return approval

    def now(path: str) -> str:
        return project.relative(Path(after_move(path, old, new)))

    left_behind = (file for file in approval.variable_files if new != old and os.path.exists(file))
    paths = {
        "source": now(approval.source),
        "base": now(approval.base),
        "own_files": tuple(sorted(map(now, approval.own_files))),
        "variable_files": tuple(sorted({*map(now, approval.variable_files), *left_behind})),
    }
    return approval.model_copy(update=paths)
