"""What machines have left in their task's bucket. The watchdog names each object NODE/NANOSECONDS-WHAT."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from skyiac.agent.node.paths import NodeState, read_json, touch
from skyiac.scratch import folder_until_exit
from skyiac.targets.vm.cloud import Access, OutcomeStore

_NAME = re.compile(r"(?P<node>[^/]+)/(?P<at>\d{1,20})-(?P<what>[\w.-]+)")
_ENDINGS = ("down", "stop", "preempted", "shut-down")
_OF_A_JOB = re.compile(r"(\d{1,9})\.(json|tgz)")
_FACTS = {"status", "exit_code", "detail", "started_at", "ended_at", "ending"}

_collected: dict[tuple[str, ...], NodeState] = {}
_collecting = threading.Lock()


def _in_order(names: Iterable[str]) -> list[re.Match[str]]:
    return sorted(filter(None, map(_NAME.fullmatch, names)), key=lambda name: int(name["at"]))


def termination_message(names: Iterable[str]) -> dict[str, tuple[str, float]]:
    """By node: why it ended since it last started, and when."""
    words: dict[str, tuple[str, float]] = {}
    for name in _in_order(names):
        if name["what"] == "started":
            words.pop(name["node"], None)
        elif name["what"] in _ENDINGS:
            words[name["node"]] = name["what"], int(name["at"]) / 1e9
    return words


def collect(store: OutcomeStore, access: Access, node_id: str) -> NodeState | None:
    names = _in_order(store.objects(access, f"{node_id}/"))
    key = tuple(name[0] for name in names)
    with _collecting:
        if names and key not in _collected:
            state = NodeState(folder_until_exit())
            latest = {name["what"]: name[0] for name in names}
            for what in filter(None, map(_OF_A_JOB.fullmatch, latest)):
                _fetch(store, access, latest[what[0]], state, int(what[1]))
            marks = [name["what"] for name in names if name["what"] in (*_ENDINGS, "started", "complete")]
            # After a notice of preemption a job may still start.
            if marks[-1:] != ["complete"] or "preempted" in marks[-2:]:
                touch(state.may_lack_jobs)
            _collected[key] = state
        return _collected.get(key)


def _fetch(store: OutcomeStore, access: Access, name: str, state: NodeState, job_id: int) -> None:
    """A job can write to the bucket too, so nothing in it is trusted to be whole or harmless."""
    import tarfile

    job = state.job(job_id)
    os.makedirs(job.logs, exist_ok=True)
    with tempfile.TemporaryFile() as file:
        store.download(access, name, file)
        file.seek(0)
        with suppress(tarfile.TarError, EOFError, ValueError, TypeError):
            if name.endswith(".json"):
                Path(f"{job.record}.new").write_bytes(file.read())
                if set(read_json(f"{job.record}.new")) >= _FACTS:
                    os.replace(f"{job.record}.new", job.record)
                return
            with tarfile.open(fileobj=file) as archive:
                for member in (one for one in archive if one.isfile() and re.fullmatch(r"logs/\.?\w[\w.-]*", one.name)):
                    with open(os.path.join(job.folder, member.name), "wb") as target:
                        shutil.copyfileobj(archive.extractfile(member) or file, target)
