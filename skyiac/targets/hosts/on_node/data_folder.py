"""A folder that stands in for a bucket or a volume. A marker file beside it names the stack that may delete it."""

from __future__ import annotations

import os
from itertools import islice
from pathlib import Path

from skyiac.agent.protocol.wire import AgentError
from skyiac.targets.hosts.on_node.folder import remove_tree


def _mark(folder: str) -> Path:
    return Path(folder).with_name(f".{Path(folder).name}.owner")


def is_owned_by_another(folder: str, owner: str) -> bool:
    return os.path.exists(folder) and not _is_marked(folder, owner)


def _is_marked(folder: str, owner: str) -> bool:
    return _mark(folder).exists() and _mark(folder).read_text() == owner


def create(folder: str, owner: str) -> None:
    if is_owned_by_another(folder, owner):
        raise AgentError(f"{folder} has just been made by another stack. Run the command again, to use it.")
    Path(folder).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _mark(folder).write_text(owner)
    Path(folder).mkdir(exist_ok=True)


def delete(folder: str, owner: str) -> None:
    if _is_marked(folder, owner):
        remove_tree(Path(folder))
        _mark(folder).unlink()


def measure(folder: str, most_files: int) -> tuple[int, bool]:
    """Returns the size in bytes of the first `most_files` files, and whether those were all the files."""
    paths = list(islice((f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names), most_files))
    return sum(os.lstat(path).st_size for path in paths if os.path.lexists(path)), len(paths) < most_files
