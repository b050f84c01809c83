"""Decides whether a node may skip `setup`: only on evidence that running it again would change nothing."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from typing import Any, Container, Sequence

from ..node.files import FILE, FOLDER
from ..node.paths import NodeState, ScriptRunFiles, list_paths, read_json, remove, write_json
from ..protocol.wire import Message
from ..workdir import uploaded
from ..workdir.uploaded import Uploads
from .setup_reads import Reads, prerequisites

_LONGEST_QUOTE = 60
_EMPTY_SHA256 = hashlib.sha256().hexdigest()


def why_repeat(state: NodeState, key: str, boot: str) -> str | None:
    """Returns why setup must run again, or None if it may be skipped. `boot` is the daemon's boot id."""
    last = read_json(state.setup_done)
    if not isinstance(last, dict):
        return "there is no record of what it read" if last else "it has not yet succeeded on this node"
    if last["key"] != key and last["boot"] == boot:
        return "its script, envs, secrets, storage or commit have changed"
    return _why_outdated(state, last, {boot}) or last["failure"]


def why_outdated(state: NodeState, boots: Container[str]) -> str | None:
    """Returns what may have undone the last setup. `boots` are the daemon's ids since the node last restarted."""
    last = read_json(state.setup_done)
    return _why_outdated(state, last, boots) if isinstance(last, dict) else None


def _why_outdated(state: NodeState, last: Message, boots: Container[str]) -> str | None:
    if last["boot"] not in boots:
        return "the node or its agent has restarted"
    uploads = uploaded.read(state)
    if changed := [path for path, fact in last["read"].items() if _fact(path, uploads) != fact]:
        return f"it read {list_paths([_as_written(path, state) for path in sorted(changed)])}, which has changed"
    if gone := [_as_written(path, state) for path in last["made"] if not os.path.lexists(path)]:
        return f"it made {list_paths(gone)}, which has gone"
    if last["names"] != _digest(uploads, with_content=False):
        return "an upload was added or removed, or has another mode or link target, or is no longer empty"
    if last["blind"] and last["content"] != _digest(uploads, with_content=True):
        return f"an upload has changed, and {last['blind']}"
    return None


def _as_written(path: str, state: NodeState) -> str:
    for real, shown in ((os.path.expanduser("~"), "~"), (state.settings()["mount_root"], "")):
        if real and path.startswith(f"{real}/"):
            return str(shown + path[len(real) :])
    return path


def _fact(path: str, uploads: Uploads, root: int | None = None) -> Any:
    """Returns a value for a path that setup read, which must be the same later for setup to be skipped."""
    upload, now = uploads.get(path), uploaded.stamp(path, root)
    if upload and upload.kind != FOLDER and uploaded.is_untouched(upload, now):
        return upload.content
    if now and stat.S_ISDIR(now[3]):
        folder = os.open(path if root is None else path.lstrip("/"), os.O_RDONLY, dir_fd=root)
        try:
            return _sha256(sorted(os.listdir(folder)))
        finally:
            os.close(folder)
    return now and now[1:4]  # a mounted bucket has no stable inode numbers


def _digest(uploads: Uploads, *, with_content: bool) -> str:
    """Returns a digest of the uploads. Every name counts, since a script can test for a name without opening it."""
    own = ((path, upload) for path, upload in sorted(uploads.items()) if not uploaded.is_git_metadata(path))
    files = ((path, upload) for path, upload in own if upload.kind != FOLDER or upload.origin == uploaded.WRITTEN)
    return _sha256(
        [
            (path, upload.mode, upload.content if with_content or _shows_without_opening(upload) else "")
            for path, upload in files
        ]
    )


def _shows_without_opening(upload: uploaded.Upload) -> bool:
    return upload.kind != FILE or upload.content == _EMPTY_SHA256


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


class SetupObserver:
    """Watches one run of setup, and records the evidence if it succeeds.

    What any earlier run on the node has read counts too, since a tool such as make reads less the second time.
    """

    def __init__(self, state: NodeState, run: ScriptRunFiles, storage: Sequence[str]) -> None:
        self._state, self._run, self._uploads = state, run, uploaded.read(state)
        self._root = os.open("/", os.O_RDONLY)
        unseen = {"paths": [], "blind": "an earlier setup on this node was not observed"}
        is_first = not os.path.exists(state.setup_done)
        self._so_far: Message = read_json(state.setup_reads) or ({"paths": [], "blind": None} if is_first else unseen)
        remove(state.setup_done)
        write_json(state.setup_reads, unseen)  # this stands if the process is killed
        self._reads: Reads | None = None
        try:
            self._reads = Reads(self._uploads, storage)
        except OSError as error:
            self._so_far["blind"] = f"what setup reads cannot be observed ({error.strerror or error})"

    def start(self) -> None:
        if self._reads:
            self._reads.start()

    def finish(self) -> None:
        read = self._reads.finish() if self._reads else set()
        if read is None:
            self._so_far["blind"] = "setup read more files than could be observed"
        named = prerequisites(read or (), self._uploads, self._root)
        self._so_far["paths"] = sorted({*self._so_far["paths"], *(read or ()), *named})
        made = {*self._so_far.get("made", ()), *(self._reads.made if self._reads else ())}
        self._so_far["made"] = sorted(path for path in made if uploaded.stamp(path, self._root))

    def write_reads(self) -> None:
        write_json(self._state.setup_reads, self._so_far)

    def write_success(self, key: str, boot: str, *, has_left_processes: bool) -> None:
        from .setup_failures import first_failure

        failed = first_failure(self._run, self._uploads)
        in_background = "what setup left in the background may have read it" if has_left_processes else None
        record = {
            "key": key,
            "boot": boot,
            "failure": failed and f"`{failed.splitlines()[0][:_LONGEST_QUOTE]}` failed in it the last time",
            "blind": self._so_far["blind"] or in_background,
            "read": {path: _fact(path, self._uploads, self._root) for path in self._so_far["paths"]},
            "made": self._so_far["made"],
            "names": _digest(self._uploads, with_content=False),
            "content": _digest(self._uploads, with_content=True),
        }
        write_json(self._state.setup_done, record)
