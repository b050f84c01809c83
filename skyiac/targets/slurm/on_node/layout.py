"""An allocation's folder, which the login node and the compute nodes share. It is all that they speak through."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from string import Template

from skyiac.agent.node.paths import read_json
from skyiac.agent.protocol.wire import Message
from skyiac.targets.hosts.on_node.folder import Folder

LOG, KEEPER, TIME_IS_UP, IMAGE, PARCEL = "slurm.log", "keeper.sh", "time-is-up", "image", "parcel"
DOOR = "door"
"""A socket, in the folder of a node's agent."""


def filled_in(path: str) -> str:
    """With only these variables, since a plan may show the result to whoever wrote the path."""
    names = ("USER", "HOME", "SCRATCH", "WORK", "SLURM_JOB_ID")
    return Template(path).safe_substitute({name: os.environ[name] for name in names if name in os.environ})


def refresh(*folders: str | Path) -> None:
    """Opening a folder makes NFS look again for files that it has found missing, which else takes up to a minute."""
    for folder in folders:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY))


class Allocation:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.order = str(self.path / "allocation.json")
        """What the keepers must know. It is there before the job is."""
        self.job = str(self.path / "job.json")
        self.last_seen = str(self.path / "ended.json")
        """How the job ended, which Slurm forgets after five minutes."""
        self.parcel = self.path / PARCEL
        self.code = self.path / "code"
        self.login_python = self.path / "python3"
        """A link, for a compute node that has no other."""

    def node(self, rank: int) -> Folder:
        return Folder(self.path / str(rank))

    def record(self, rank: int) -> Message | None:
        """Where the node runs, once it does."""
        refresh(self.node(rank).path, self.node(rank).agent.folder)
        record: Message | None = read_json(str(self.node(rank).record_file))
        return record

    def mark(self, rank: int, event: str) -> str:
        """`leaving` holds when the node got SIGTERM, `failed` why it could not start, and `left` nothing."""
        return str(self.path / f"{rank}.{event}")

    def python(self, code: str, finder: str = "skyiac/targets/hosts/on_node/python.sh") -> list[str]:
        """Runs a line with the code that the allocation was made with, on any Python there that is new enough."""
        return [
            *("env", f"SKYIAC_LAST_PYTHON={self.login_python}", "/bin/sh"),
            str(self.code / finder),
            "-c",
            f"import sys; sys.path.insert(0, sys.argv.pop(1)); {code}",
            str(self.code),
        ]
