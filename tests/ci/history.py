"""Reads from git which paths have changed, and which turn of the rotation it is."""

import os
import subprocess
import time

DAY = 24 * 60 * 60


def current_turn(root):
    """The turn is the day of the last commit, so that one day's commits all get the same tests."""
    return int(os.environ.get("CI_TURN") or _last_day(root))


def changed_paths(root):
    """Returns the paths, or None if git cannot tell, and a sentence that says what they were compared with."""
    base, meaning = _base(root)
    listed = _git(root, "diff", "--name-only", "--no-renames", "-z", base, "--") if base else None
    if listed is None:
        return None, f"git cannot compare with {meaning}, so every suite counts as changed."
    untracked = _git(root, "ls-files", "--others", "--exclude-standard", "-z")
    paths = set(f"{listed}\0{untracked}".split("\0")) - {""}
    return paths, f"{len(paths)} paths differ from {base[:12]}, which is {meaning}."


def _base(root):
    if base := os.environ.get("CI_BASE"):
        return base, "CI_BASE"
    fork = _git(root, "merge-base", "HEAD", "origin/main")
    if fork and fork != _git(root, "rev-parse", "HEAD"):
        return fork, "where this branch left origin/main"
    # In a fresh clone of main, nothing says which commits are new.
    before = (_last_day(root) - 1) * DAY
    base = _git(root, "rev-list", "--first-parent", "--max-count=1", f"--min-age={before}", "HEAD")
    return base, "the commit before the last two days of work"


def _last_day(root):
    return int(_git(root, "log", "--max-count=1", "--format=%ct") or time.time()) // DAY


def _git(root, *arguments):
    if not (root / ".git").exists():  # git would otherwise read a repository further up
        return None
    done = subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else None
