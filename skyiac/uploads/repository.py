"""Reads what a git checkout says about an upload: the files that it excludes and tracks, and its commit.

Only read-only git commands are run, and none of them starts a program that the repository's settings name.
"""

import logging
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from skyiac.events import timed

_log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 60
# Git sets these variables for a hook. If a hook runs skyiac, they would point every call at the hook's repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
# A partial clone would fetch missing objects, running whatever command its settings name for that.
_NO_FETCHING = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}


class Commit(NamedTuple):
    id: str
    branch: str | None
    """The branch's full name, such as refs/heads/main. None if HEAD is detached."""
    text: str
    """The commit object, decoded with `os.fsdecode` so that any bytes survive."""


@dataclass(frozen=True)
class Repository:
    top: str
    git_folder: str

    @classmethod
    def at(cls, folder: str) -> "Repository | None":
        """Returns the repository, worktree or submodule whose top is exactly this folder."""
        marker = os.path.join(folder, ".git")
        if os.path.lexists(f"{marker}/HEAD"):
            return cls(folder, marker)
        line = _first_line(marker)
        return cls(folder, os.path.join(folder, line.removeprefix("gitdir: "))) if line.startswith("gitdir: ") else None

    @classmethod
    def around(cls, folder: str) -> "Repository | None":
        """Returns the nearest repository at or above a folder. A `.git` folder is part of no checkout."""
        for candidate in (Path(folder), *Path(folder).parents):
            if candidate.name == ".git":
                break
            if repository := cls.at(str(candidate)):
                return repository
        return None

    def exclude_files(self) -> list[str]:
        """Returns the global excludes file, then the repository's info/exclude, which overrides it.

        Either may be missing.
        """
        chosen = self._git(self.top, "config", "--null", "--path", "--get", "core.excludesFile")
        default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
        # A worktree shares info/exclude with its main repository.
        common = os.path.join(self.git_folder, _first_line(f"{self.git_folder}/commondir"))
        files = (os.path.join(self.top, chosen.removesuffix("\0")) if chosen else default, f"{common}/info/exclude")
        return list(map(os.path.realpath, files))

    def tracked(self, folder: str) -> set[str]:
        """Returns the absolute paths of the tracked files below a folder, and of the folders that hold them."""
        found: set[str] = set()
        for file in self._git(folder, "ls-files", "-z").split("\0"):
            path = file
            while path and path not in found:
                found.add(path)
                path = path.rpartition("/")[0]
        return {os.path.join(folder, path) for path in found}

    def head(self) -> Commit | None:
        """Returns the checked-out commit, or None if the repository has no commit yet."""
        header, _, text = self._git(self.top, "cat-file", "--batch", stdin=b"HEAD\n").partition("\n")
        match header.split():
            case [commit, "commit", _]:
                branch = self._git(self.top, "symbolic-ref", "--quiet", "HEAD").removesuffix("\n")
                return Commit(commit, branch or None, text.removesuffix("\n"))
        return None

    def _git(self, folder: str, *arguments: str, stdin: bytes = b"") -> str:
        """Returns git's output. That is empty if git is missing or fails, since an upload must work without git."""
        where = ["-C", folder, f"--git-dir={self.git_folder}", f"--work-tree={self.top}"]
        argv = ["git", *where, "--no-pager", "--no-replace-objects", "-c", "core.fsmonitor=", *arguments]
        environment = {name: value for name, value in os.environ.items() if name not in _LOCATIONS} | _NO_FETCHING
        try:
            # Git starts outside the checkout, so that a relative entry of PATH cannot find a `git` in there.
            with timed(_log, "`git %s` in %s", arguments[0], folder):
                done = subprocess.run(
                    argv,
                    cwd="/",
                    env=environment,
                    input=stdin,
                    capture_output=True,
                    timeout=_TIMEOUT_SECONDS,
                    check=True,
                )
        except (OSError, subprocess.SubprocessError):
            return ""
        return os.fsdecode(done.stdout)


def _first_line(path: str) -> str:
    if not os.path.isfile(path):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.readline(4096)).rstrip("\r\n").replace("\0", "")
