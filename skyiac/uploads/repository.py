"""What a git checkout says about its uploads: which files it excludes, which it tracks, and its commit.

Only commands that read are run, and none of them starts a program that the repository's settings name.
"""

import logging
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from skyiac.events import timed

_log = logging.getLogger(__name__)

_ANSWER_SECONDS = 60
# Git sets these for a hook, from which skyiac may be run, and they would lead to the hook's repository.
_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
# A partial clone fetches what it lacks, with whatever command its settings give for that.
_NO_FETCHING = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": ""}


class Commit(NamedTuple):
    id: str
    branch: str | None
    """The full name, as in refs/heads/main. None if HEAD is detached."""
    text: str
    """The commit object, decoded as a file name is, so that any bytes survive."""


@dataclass(frozen=True)
class Repository:
    top: str
    git_folder: str

    @classmethod
    def at(cls, folder: str) -> "Repository | None":
        """The repository, worktree or submodule whose top is this very folder."""
        marker = os.path.join(folder, ".git")
        if os.path.lexists(f"{marker}/HEAD"):
            return cls(folder, marker)
        line = _first_line(marker)
        return cls(folder, os.path.join(folder, line.removeprefix("gitdir: "))) if line.startswith("gitdir: ") else None

    @classmethod
    def around(cls, folder: str) -> "Repository | None":
        """The nearest one at or above a folder. Git's own folder is part of no checkout."""
        for candidate in (Path(folder), *Path(folder).parents):
            if candidate.name == ".git":
                break
            if repository := cls.at(str(candidate)):
                return repository
        return None

    def exclude_files(self) -> list[str]:
        """The global excludes file and the repository's info/exclude, the weaker first. Either may be missing."""
        chosen = self._ask(self.top, "config", "--null", "--path", "--get", "core.excludesFile")
        default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git/ignore")
        common = os.path.join(self.git_folder, _first_line(f"{self.git_folder}/commondir"))  # a worktree shares it
        files = (os.path.join(self.top, chosen.removesuffix("\0")) if chosen else default, f"{common}/info/exclude")
        return list(map(os.path.realpath, files))

    def tracked(self, folder: str) -> set[str]:
        """The absolute paths of the tracked files below a folder, and of the folders that hold them."""
        found: set[str] = set()
        for file in self._ask(folder, "ls-files", "-z").split("\0"):
            path = file
            while path and path not in found:
                found.add(path)
                path = path.rpartition("/")[0]
        return {os.path.join(folder, path) for path in found}

    def head(self) -> Commit | None:
        """None before the first commit."""
        header, _, text = self._ask(self.top, "cat-file", "--batch", given=b"HEAD\n").partition("\n")
        match header.split():
            case [commit, "commit", _]:
                branch = self._ask(self.top, "symbolic-ref", "--quiet", "HEAD").removesuffix("\n")
                return Commit(commit, branch or None, text.removesuffix("\n"))
        return None

    def _ask(self, folder: str, *arguments: str, given: bytes = b"") -> str:
        """Returns nothing if git is not installed or fails, since an upload does not depend on git."""
        where = ["-C", folder, f"--git-dir={self.git_folder}", f"--work-tree={self.top}"]
        argv = ["git", *where, "--no-pager", "--no-replace-objects", "-c", "core.fsmonitor=", *arguments]
        environment = {name: value for name, value in os.environ.items() if name not in _LOCATIONS} | _NO_FETCHING
        try:
            # It starts outside the checkout, so that a relative entry of PATH cannot find a `git` in there.
            with timed(_log, "`git %s` in %s", arguments[0], folder):
                done = subprocess.run(
                    argv,
                    cwd="/",
                    env=environment,
                    input=given,
                    capture_output=True,
                    timeout=_ANSWER_SECONDS,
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
