"""The files and folders of a mount that the kernel knows by number, and the locks on their names."""

from __future__ import annotations

import itertools
import threading
import time
from contextlib import contextmanager
from typing import Callable, Iterator, Sequence

from ..storage.staging import StagedFile
from .client import Version


class Inode:
    def __init__(self, number: int, name: str, *, is_folder: bool) -> None:
        self.number, self.is_folder = number, is_folder
        self.name: str | None = name
        """The path within the mount, or None once the file has been deleted or replaced."""
        self.lookups = self.handles = self.writers = 0
        self.version: Version | None = None
        """The version of a file's object when the bucket was last asked, or None until a new file is uploaded."""
        self.staged: StagedFile | None = None
        self.known_file: str | None = None
        """A file within a folder. One request for it shows that the folder still exists, without a listing."""
        self.has_marker = False
        self.changed_ns = time.time_ns()
        """The time at which this node last changed a folder's entries."""

    @property
    def is_unsent(self) -> bool:
        return bool(self.staged and self.staged.is_unsent)

    @property
    def is_ahead(self) -> bool:
        """True if this node's copy counts, whatever the bucket holds."""
        return self.is_unsent or bool(self.staged and self.writers)


class Inodes:
    """The inode tables. `lock` guards them and the inodes' counters, and never spans a request to the bucket."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.by_number: dict[int, Inode] = {}
        self.by_name: dict[str, Inode] = {}
        self.staged: set[Inode] = set()
        self._numbers = itertools.count(1)
        self._locked_names: list[str] = []
        self.add("", is_folder=True).lookups = 1

    def add(self, name: str, *, is_folder: bool) -> Inode:
        with self.lock:
            self.detach(name)
            inode = Inode(next(self._numbers), name, is_folder=is_folder)
            self.by_number[inode.number] = self.by_name[name] = inode
            return inode

    def detach(self, name: str) -> None:
        """Removes the name from its inode, which lives on for the handles that have it open."""
        with self.lock:
            if inode := self.by_name.pop(name, None):
                inode.name = None
                if inode.staged:
                    inode.staged.mark_sent()
                self.drop_if_unused(inode)

    def drop_if_unused(self, inode: Inode) -> None:
        with self.lock:
            if inode.handles or inode.is_unsent:
                return
            if inode.staged:
                inode.staged.discard()
                inode.staged = None
                self.staged.remove(inode)
            if not inode.lookups and inode.number in self.by_number:
                del self.by_number[inode.number]
                if inode.name is not None:
                    del self.by_name[inode.name]

    def move(self, top: Inode, new: str) -> list[Inode]:
        """Renames an inode and all within it, and returns them."""
        with self.lock:
            old = str(top.name)
            names = [name for name in self.by_name if is_within(name, old)] if top.is_folder else [old]
            moved = []
            for name in names:
                inode = self.by_name.pop(name)
                inode.name, inode.known_file = new + name[len(old) :], None
                self.detach(inode.name)
                self.by_name[inode.name] = inode
                if inode.staged and inode.staged.is_unsent:
                    inode.staged.mark_unsent(inode.name, has_failed=inode.staged.has_failed)
                moved.append(inode)
            return moved

    def unsent_within(self, folder: str) -> list[Inode]:
        with self.lock:
            return [inode for inode in self.staged if inode.is_unsent and is_within(str(inode.name), folder)]

    @contextmanager
    def locking(self, names: Callable[[], Sequence[str]]) -> Iterator[Sequence[str]]:
        """Locks the names and all within them.

        `names` is a function, since a rename may change them during the wait.
        """
        with self.lock:
            self.lock.wait_for(
                lambda: (
                    not any(
                        is_within(own, other) or is_within(other, own)
                        for own in names()
                        for other in self._locked_names
                    )
                )
            )
            own = names()
            self._locked_names += own
        try:
            yield own
        finally:
            with self.lock:
                for name in own:
                    self._locked_names.remove(name)
                self.lock.notify_all()


def is_within(name: str, folder: str) -> bool:
    return not folder or name == folder or name.startswith(folder + "/")
