"""Calls Linux's inotify through libc."""

from __future__ import annotations

import os
import struct
from typing import Iterator

MODIFY, ATTRIB, CLOSE_NOWRITE, OPEN = 0x2, 0x4, 0x10, 0x20
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
OVERFLOW, IS_FOLDER = 0x4000, 0x40000000

_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name


class Inotify:
    """One inotify instance. Creating it raises OSError if the system has no inotify, or no instance left."""

    def __init__(self) -> None:
        try:
            import ctypes

            self._libc, self._errno = ctypes.CDLL(None, use_errno=True), ctypes.get_errno
            self.descriptor = self._checked(self._libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))
        except (ImportError, AttributeError) as error:
            raise OSError("the node has no inotify") from error

    def watch(self, folder: str, mask: int) -> int:
        return self._checked(self._libc.inotify_add_watch(self.descriptor, os.fsencode(folder), mask))

    def events(self) -> Iterator[tuple[int, int, str]]:
        """Yields the watch, the mask and the name of each event that is waiting now."""
        while True:
            try:
                data, at = os.read(self.descriptor, 1 << 18), 0
            except BlockingIOError:
                return
            while at < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, at)
                at += _EVENT.size + length
                yield watch, mask, os.fsdecode(data[at - length : at].rstrip(b"\0"))

    def close(self) -> None:
        os.close(self.descriptor)

    def _checked(self, result: int) -> int:
        if result < 0:
            raise OSError(self._errno(), os.strerror(self._errno()))
        return result
