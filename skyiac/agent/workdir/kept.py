"""Where a job's file goes when an upload, a checkout or a copy needs its place."""

from __future__ import annotations

import os
import shutil
import time

from ..node.paths import WORKDIR

KEPT = "~/sky_kept"
_MOST_NAMED = 5


def new_folder_name() -> str:
    return f"{KEPT}/{time.strftime('%Y-%m-%d-%H%M%S', time.gmtime())}-{os.getpid()}"


def short(path: str) -> str:
    """A path on the node, as its user would write it."""
    return path[len(WORKDIR) + 1 :] if path.startswith(f"{WORKDIR}/") else path


def listed(paths: list[str]) -> str:
    shown = ", ".join(os.fsencode(short(path)).decode(errors="replace") for path in paths[:_MOST_NAMED])
    return shown + f" and {len(paths) - _MOST_NAMED:,} more" * bool(paths[_MOST_NAMED:])


class Aside:
    """One folder under ~/sky_kept, which is made only if something goes there."""

    def __init__(self) -> None:
        self.folder = new_folder_name()
        self._paths: list[str] = []

    def move(self, real: str, path: str) -> None:
        """`real` is where the node's `path` really lies."""
        place = os.path.expanduser(f"{self.folder}/{short(path).lstrip('~/')}")
        while os.path.lexists(place):
            place += "~"
        os.makedirs(os.path.dirname(place), exist_ok=True)
        shutil.move(real, place)
        self._paths.append(path)

    def note(self) -> str:
        if not self._paths:
            return ""
        return f"the node's own {listed(self._paths)} was in the way, and is kept in {self.folder}"
