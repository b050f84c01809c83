"""Moves a job's file to ~/sky_kept when an upload, a checkout or a copy needs its path."""

from __future__ import annotations

import os
import shutil
import time

from ..node.paths import list_paths, short_path

KEPT = "~/sky_kept"


def new_folder_name() -> str:
    return f"{KEPT}/{time.strftime('%Y-%m-%d-%H%M%S', time.gmtime())}-{os.getpid()}"


class Aside:
    """One folder under ~/sky_kept, which is created only when a file is moved there."""

    def __init__(self) -> None:
        self.folder = new_folder_name()
        self._paths: list[str] = []

    def move(self, real: str, path: str) -> None:
        """Moves the file at `real` aside. `path` is the name by which the user knows it."""
        place = os.path.expanduser(f"{self.folder}/{short_path(path).lstrip('~/')}")
        while os.path.lexists(place):
            place += "~"
        os.makedirs(os.path.dirname(place), exist_ok=True)
        shutil.move(real, place)
        self._paths.append(path)

    def note(self) -> str:
        if not self._paths:
            return ""
        return f"the node's own {list_paths(self._paths)} was in the way, and is kept in {self.folder}"
