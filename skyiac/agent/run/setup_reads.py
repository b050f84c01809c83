"""Observes which of a node's uploads and stored files a setup script reads."""

from __future__ import annotations

import fnmatch
import os
import re
import select
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Iterable, Iterator, Sequence

from ..node import inotify
from ..node.files import FILE, FOLDER
from ..node.paths import WORKDIR
from ..workdir.uploaded import Uploads

_READ = inotify.CLOSE_NOWRITE
_MADE = inotify.CREATE | inotify.MOVED_TO
# ACCESS is left out, because it fires on every read. Closing a file, or opening an upload, says as much.
_MASK = inotify.OPEN | inotify.CLOSE_NOWRITE | inotify.ATTRIB | inotify.MOVED_FROM | inotify.DELETE | _MADE
_MAKEFILE = re.compile(r"/(GNUm|[Mm])akefile$|\.mk$")
# A mounted bucket may hold millions of objects.
_MOST_STORED_ENTRIES, _STORAGE_SECONDS = 5000, 2


class Reads:
    """Collects the paths that setup reads. Creating it raises OSError if the uploads cannot be watched."""

    def __init__(self, uploads: Uploads, storage: Sequence[str]) -> None:
        self._uploads, self._inotify = uploads, inotify.Inotify()
        self._folders: dict[int, str] = {}
        self._stored = set(_folders_in(storage))
        self.made: set[str] = set()
        """The paths that setup created directly in the watched folders."""
        self._read: set[str] = set()
        self._has_missed = False
        try:
            self._watch()
        except OSError:
            self._inotify.close()
            raise
        self._ended, self._end = os.pipe()
        self._thread = threading.Thread(target=self._gather, daemon=True)

    def _watch(self) -> None:
        folders = {path if upload.kind == FOLDER else os.path.dirname(path) for path, upload in self._uploads.items()}
        for folder in folders | self._stored | {os.path.expanduser(WORKDIR)}:
            with suppress(FileNotFoundError, NotADirectoryError):
                self._folders[self._inotify.watch(folder, _MASK)] = folder
        # Some sandboxes and network file systems accept a watch, and never report.
        files = (path for path, upload in self._uploads.items() if upload.kind == FILE and os.path.isfile(path))
        if probe := next(files, None):
            os.close(os.open(probe, os.O_RDONLY))
            if not list(self._inotify.events()):
                raise OSError("the node's file system does not report reads")

    def start(self) -> None:
        """Starts the thread.

        The process must be in its mount namespace by now, since entering needs a single thread.
        """
        self._thread.start()

    def finish(self) -> set[str] | None:
        """Returns the paths that were read, listed or changed, or None if the kernel dropped events."""
        os.close(self._end)
        self._thread.join()
        self._inotify.close()
        return None if self._has_missed else self._read

    def _gather(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._ended in select.select([self._inotify.descriptor, self._ended], [], [])[0]
            for watch, mask, name in self._inotify.events():
                self._has_missed |= bool(mask & inotify.OVERFLOW)
                if watch in self._folders:
                    self._take(self._folders[watch], mask, name)

    def _take(self, folder: str, mask: int, name: str) -> None:
        path = f"{folder}/{name}" if name else folder
        if mask & inotify.IS_FOLDER and path in self._stored:
            self._read.update([path] if mask & _READ else ())
        elif mask & inotify.IS_FOLDER:
            self.made.update([path] if mask & _MADE else ())
            if mask & inotify.MOVED_FROM:  # later events in a moved folder cannot be matched to uploads
                self._read.update(inner for inner in self._uploads if inner.startswith(f"{path}/"))
        elif path in self._uploads:
            self._read.add(path)
        elif mask & _MADE:
            self.made.add(path)
        elif mask & _READ and path not in self.made and (folder in self._uploads or folder in self._stored):
            self._read.add(path)


def prerequisites(read: Iterable[str], uploads: Uploads, root: int) -> set[str]:
    """Returns the uploads that a Makefile names outside its recipes.

    make compares their dates, which fires no event.
    """
    found: set[str] = set()
    for path in (path for path in read if _MAKEFILE.search(path)):
        with suppress(OSError), open(os.open(path.lstrip("/"), os.O_RDONLY, dir_fd=root), "rb") as file:
            text = re.sub(r"(?m)^\t.*|#.*", "", os.fsdecode(file.read()).replace("\\\n", " "))
            words = {word for word in re.split(r"[\s:=|,()]+", text) if "." in word or word.strip("%*/")}
            for word in (os.path.normpath(f"{os.path.dirname(path)}/{word}").replace("%", "*") for word in words):
                found.update(fnmatch.filter(uploads, word) if "*" in word else {word} & uploads.keys())
    return {path for path in found if uploads[path].kind == FILE}


def _folders_in(roots: Sequence[str]) -> Iterator[str]:
    """Yields the folders below the roots, shallowest first, until the limit on entries or on time is reached."""
    waiting, left, deadline = deque(roots), _MOST_STORED_ENTRIES, time.monotonic() + _STORAGE_SECONDS
    while waiting:
        yield (folder := waiting.popleft())
        if left > 0 and time.monotonic() < deadline:
            with suppress(OSError), os.scandir(folder) as listing:
                for _, entry in zip(range(left), listing):
                    left -= 1
                    waiting.extend([entry.path] if entry.is_dir(follow_symlinks=False) else ())
