"""What jobs wrote in their workdirs, saved before skyiac deleted their nodes. Only `destroy --delete-data` drops it.

Nodes on this machine save it in a folder here, as plain files. That of all others is kept in the state, encrypted.
"""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from skyiac import folders
from skyiac.state.stack import StackState

_NAME = re.compile(r"(\d+)-(\d+)-(\d+)-\w+")


@dataclass(frozen=True, order=True)
class KeptOutput:
    """Of one node, as it was after a job. Its paths start in the node's home folder."""

    saved_ns: int
    job: int
    rank: int
    name: str
    folder: Path | None
    """None if it is in the state."""


def folder_here(stack: StackState, task: str = "") -> Path:
    return folders.home() / "outputs" / stack.owner / task


def key_of(stack: StackState, task: str, name: str = "") -> str:
    return stack.key("outputs", task, *filter(None, [name]))


def of_task(stack: StackState, task: str) -> list[KeptOutput]:
    """Oldest first."""
    places: dict[str, Path | None] = dict.fromkeys(stack.store.names(key_of(stack, task)))
    places |= {path.name: path for path in folder_here(stack, task).glob("*")}
    named = filter(None, map(_NAME.fullmatch, places))
    return sorted(KeptOutput(int(one[1]), int(one[2]), int(one[3]), one[0], places[one[0]]) for one in named)


def tasks_with_any(stack: StackState) -> list[str]:
    names = {*stack.store.names(stack.key("outputs")), *(path.name for path in folder_here(stack).glob("*"))}
    return sorted(name for name in names if of_task(stack, name))


def drop_all(stack: StackState) -> None:
    stack.store.delete(stack.key("outputs"))
    shutil.rmtree(folder_here(stack), ignore_errors=True)
