"""Finds what jobs have written in the workdir, and whether it has been saved, so that the node may be deleted."""

from __future__ import annotations

import hashlib
import json
import math
import os
import shutil
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Iterable

from ..node import files, trees
from ..node.files import FOLDER, Entry
from ..node.paths import WORKDIR, NodeState, read_json, write_json
from ..protocol.wire import AgentError, Channel
from . import uploaded
from .kept import KEPT

if TYPE_CHECKING:
    from ..protocol.messages import JobRecord, Outcome, OutputFacts, Settings

MOST_BYTES = 1 << 30
"""At most this much output is saved for each node."""
_CACHES = ("__pycache__",)


def copy_name(node_id: str, rank: int, job_id: int) -> str:
    """Names a copy of one node's output after a job.

    The last part identifies the node, whose older copies it replaces.
    """
    return f"{time.time_ns()}-{job_id}-{rank}-{hashlib.sha256(node_id.encode()).hexdigest()[:12]}"


def is_replaced_by(old: str, new: str) -> bool:
    return old != new and old.rpartition("-")[2] == new.rpartition("-")[2]


class Output:
    """The files in the workdir and in ~/sky_kept that did not come from an upload, a checkout, a copy or `setup`."""

    def __init__(self, state: NodeState, home: str = "") -> None:
        """`home` is the node's home folder, which a process outside the node must give."""
        self._state, self._settings, self._uploads = state, state.settings(), uploaded.read(state)
        home = home or os.path.expanduser("~")
        self._runs, self._preparations = _periods(state)
        mounted = (mount["destination"] for mount in self._settings.get("storage") or () if mount["mode"] != "COPY")
        self._skipped = {home + path[1:] for path in mounted if path.startswith("~")}
        self._stamps: list[object] = []
        self._home = home
        found = [
            item for top in (KEPT, WORKDIR, *_other_places(state, home)) for item in self._walk(home + top[1:], top[1:])
        ]
        self.found = [(home, Entry("", FOLDER, 0o700, 0, "")), *found] if found else []
        self.bytes = sum(entry.size for _, entry in self.found)
        self.digest = hashlib.sha256(json.dumps(self._stamps).encode()).hexdigest()

    @property
    def is_saved(self) -> bool:
        return not self.found or read_json(self._state.output_saved) == self.digest

    def require_small_enough(self) -> None:
        if self.bytes > MOST_BYTES and not self.is_saved:
            size = f"{self.bytes / MOST_BYTES:,.1f} GB"
            raise AgentError(f"its jobs wrote {size} in the workdir, and at most 1 GB a node is saved")

    @property
    def facts(self) -> OutputFacts:
        count = sum(entry.kind != FOLDER for _, entry in self.found)
        return {"files": 0} if self.is_saved else {"files": count, "bytes": self.bytes, "digest": self.digest}

    def send(self, channel: Channel) -> None:
        """Sends the output's facts, then its files if any are unsaved, and then a last frame."""
        channel.send(facts := self.facts)
        if facts["files"]:
            trees.send_entries(channel, "", self.found)
        channel.send({"end": True})

    def save_in(self, folder: str) -> None:
        """Saves the output to a local folder. A node on the user's own machine does this without a client."""
        rank = self._settings["rank"]
        name = copy_name(self._settings["nodes"][rank]["id"], rank, max(self._state.job_ids(), default=0))
        os.makedirs(folder, mode=0o700, exist_ok=True)
        unfinished = os.path.join(folder, f".{name}")
        try:
            trees.copy_entries("", self.found, unfinished)
            os.rename(unfinished, os.path.join(folder, name))
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        for old in (old for old in os.listdir(folder) if is_replaced_by(old, name)):
            shutil.rmtree(os.path.join(folder, old), ignore_errors=True)
        note_saved(self._state, self.digest)

    def _walk(self, real: str, path: str) -> list[tuple[str, Entry]]:
        """Returns the output at or below a path. A folder is included only if it holds some."""
        try:
            status = os.lstat(real)
            entry = files.describe(real, path, status)
            if entry is None or real in self._skipped or os.path.basename(real) in _CACHES:
                return []
            if entry.kind == FOLDER:
                below = [
                    item for name in sorted(os.listdir(real)) for item in self._walk(f"{real}/{name}", f"{path}/{name}")
                ]
                return [(real, entry), *below] if below else []
        except FileNotFoundError:
            return []
        if not (path.startswith(f"{KEPT[1:]}/") or self._is_job_output(real, status)):
            return []
        if entry.kind == files.LINK:
            entry = entry._replace(content=trees.portable_link(real, self._home))
        self._stamps.append([path, status.st_size, status.st_ctime_ns])
        return [(real, entry)]

    def _is_job_output(self, real: str, status: os.stat_result) -> bool:
        upload, at = self._uploads.get(real), status.st_ctime_ns
        if upload and upload.origin != uploaded.FOUND and uploaded.is_intact(upload, real):
            return False
        is_in_a_run = any(start <= at <= end for start, end in self._runs)
        if is_in_a_run or not real.startswith(f"{self._home}{WORKDIR[1:]}/"):
            return is_in_a_run
        return not any(start <= at <= end for start, end in self._preparations)


def _other_places(state: NodeState, home: str) -> list[str]:
    """Returns the other paths in the home folder if an artifact there matched nothing, since it may be misspelt."""
    unmatched = (path for run in state.script_runs() for path in read_json(run.saved, {}).get("unmatched", ()))
    if not any(path.startswith("~/") and not path.startswith(f"{WORKDIR}/") for path in unmatched):
        return []
    return [f"~/{name}" for name in sorted(os.listdir(home)) if not name.startswith((".", "sky_", "sky-", "miniconda"))]


def _periods(state: NodeState) -> tuple[list[tuple[float, float]], list[tuple[float, float]]]:
    """Returns the periods in which `run` scripts ran, and those in which the node was being prepared for them."""
    runs, preparations = [], []
    for run in state.script_runs():
        started, began, ended = map(_written_at, (run.pid, run.began, run.outcome))
        if run.phase == "run":
            runs.append((began, ended))
        # A script run with no recorded end covers no time, so that files written later count as output.
        if (end := began if run.phase == "run" else ended) != math.inf:
            preparations.append((started, end))
    return runs, preparations


def _written_at(path: str) -> float:
    with suppress(FileNotFoundError):
        return os.stat(path).st_mtime_ns
    return math.inf


def note_saved(state: NodeState, digest: str) -> None:
    with suppress(OSError):  # after a full disk the next client saves the output again
        write_json(state.output_saved, digest)


def must_keep(settings: Settings, *, must_be_saved: bool) -> bool:
    """True if a timer may delete the node only once its output has been saved."""
    return must_be_saved or bool(settings.get("keeps_output"))


def may_delete(state: NodeState, *, must_be_saved: bool) -> bool:
    """True if a timer may delete this node. The node first saves its output, if it can do so without a client."""
    settings = state.settings()
    if not must_keep(settings, must_be_saved=must_be_saved):
        return True
    with suppress(AgentError, OSError):
        if not (output := Output(state)).is_saved and settings.get("output_folder"):
            output.require_small_enough()
            output.save_in(settings["output_folder"])
            return True
        return output.is_saved
    return False


def save_problems(results: Iterable[JobRecord | Outcome]) -> tuple[bool, bool]:
    """Returns whether the last save failed, and whether any save was incomplete. `results` are oldest first."""
    saves = [result for result in results if result.get("saves")]
    has_failed = bool(saves and saves[-1].get("unsaved"))
    return has_failed, any(
        result.get("unsaved") or result.get("unmatched") or result.get("links_out") for result in saves
    )
