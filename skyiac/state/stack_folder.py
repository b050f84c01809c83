"""Records the folder of a stack that was started outside a project, and finds that folder again after it has moved."""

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
    """The absolute path from which the file's relative paths were resolved."""
    folder_identity: str | None = None
    file_identity: str | None = None
    file_modified_ns: int | None = None
    project: str | None = None
    """The name of the project that has since been created around the folder, if any."""
    in_project: str | None = None
    """The folder, relative to that project's root."""
    added_by_init: tuple[str, ...] = ()
    """The files that `init` created, relative to that root. Uploading them would make the stack's jobs run again."""

    @property
    def folder(self) -> Path:
        return Path(self.source).parent

    def at(self, source: Path, base: Path) -> "StackFolder":
        """Returns this record, updated for the current path and identity of the stack's file."""
        modified = source.stat().st_mtime_ns if source.exists() else None
        facts = {"folder_identity": identity(source.parent), "file_identity": identity(source)}
        return self.model_copy(update={"source": str(source), "base": str(base), "file_modified_ns": modified, **facts})

    def find(self, near: Iterable[Path], is_worth_a_search: Callable[[], bool]) -> Path | None:
        """Returns where the folder is now, or None if it has gone.

        The search looks below each folder in `near`. If `is_worth_a_search` returns true, it also lists the folders
        beside the old location, which is slower.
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
    """Returns an id that survives a rename and differs for a copy, or None if the system has no creation times.

    An inode number alone is not enough, because a new file soon reuses it.
    """
    try:
        status = path.stat()
    except OSError:
        return None
    created = getattr(status, "st_birthtime", None) or _birth_time(path)
    return f"{status.st_ino}-{created}" if created else None


def _birth_time(path: Path) -> int | None:
    """Returns the file's creation time through statx, because `os.stat` does not report it on Linux."""
    statx, result = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(_STATX_BYTES)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result) != 0:
        return None
    seconds, nanoseconds = struct.unpack_from("qI", result, _BTIME_OFFSET)
    return seconds * 10**9 + nanoseconds if struct.unpack_from("I", result)[0] & _STATX_BTIME else None


def after_move(path: str, old: Path, new: Path) -> str:
    """Returns where an absolute path leads now that the folder `old` has moved to `new`."""
    moved = os.path.normpath(new / os.path.relpath(path, old))
    has_moved = Path(path).is_relative_to(old) or (os.path.exists(moved) and not os.path.exists(path))
    return moved if has_moved else path


def as_seen_from(project: Project, approval: Approval) -> Approval:
    """Returns the approval with its paths updated, after the stack's folder has moved or become part of a project."""
    old, new = Path(approval.source).parent, project.stack_folder
    if new is None or not os.path.isabs(approval.base) or (new == old and not project.is_declared):
        return approval

    def updated(path: str) -> str:
        return project.relative(Path(after_move(path, old, new)))

    left_behind = (file for file in approval.variable_files if new != old and os.path.exists(file))
    paths = {
        "source": updated(approval.source),
        "base": updated(approval.base),
        "own_files": tuple(sorted(map(updated, approval.own_files))),
        "variable_files": tuple(sorted({*map(updated, approval.variable_files), *left_behind})),
    }
    return approval.model_copy(update=paths)
