"""Before a COPY mount is brought up to date, moves aside what jobs have put in its way."""

from __future__ import annotations

import os
import stat
from typing import Callable, Iterator, Mapping

from ..workdir.kept import Aside

Listing = Mapping[str, int]
"""The size of each file of the source, by its path below the top. A folder has -1."""


def listing_of(folder: str) -> Listing:
    return {path: -1 if stat.S_ISDIR(status.st_mode) else status.st_size for path, status in _below(folder, "")}


def make_way(target: str, destination: str, copied_ns: int | None, list_source: Callable[[], Listing]) -> str:
    """`copied_ns` is when the last copy ended, if one has. Returns what there is to say."""
    aside, source = Aside(), None
    for path, status in list(_below(target, "")):
        if stat.S_ISDIR(status.st_mode) or (copied_ns is not None and status.st_ctime_ns <= copied_ns):
            continue
        source = list_source() if source is None else source
        # After a copy that was cut short, a file of the right size is the copy's own.
        is_copied = copied_ns is None and stat.S_ISREG(status.st_mode) and source.get(path) == status.st_size
        if path in source and not is_copied:
            aside.move(target + path, destination + path)
    return aside.note()


def _below(top: str, path: str) -> Iterator[tuple[str, os.stat_result]]:
    if os.path.exists(top + path) or (path and os.path.islink(top + path)):
        status = os.lstat(top + path) if path else os.stat(top)
        yield path, status
        for name in os.listdir(top + path) if stat.S_ISDIR(status.st_mode) else ():
            yield from _below(top, f"{path}/{name}")
