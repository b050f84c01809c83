"""What each node has taken of this host, where all of its users see it.

A claim is a link whose target is its text. So it appears whole or not at all, and anyone can read it whatever the
umask. The folder's sticky bit keeps it from others.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from skyiac.agent.node.paths import remove
from skyiac.agent.protocol.wire import AgentError, Message
from skyiac.targets.hosts.on_node.folder import Folder

_PLACE, _PREFIX = Path("/var/tmp"), "skyiac-claim-"
_SHAPE = {"by": str, "folder": str, "gpus": list, "cpus": (int, float), "memoryGb": (int, float), "isWhole": bool}
_LOCK_SECONDS = 60


def path_of(node_id: str) -> Path:
    return _PLACE / f"{_PREFIX}{node_id}"


def lock() -> int:
    """On the folder itself, so that no file is left. It ends with this process, or when the descriptor is closed."""
    descriptor, deadline = os.open(_PLACE, os.O_RDONLY), time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(0.05)
    os.close(descriptor)
    raise AgentError(f"another program has kept {_PLACE} locked for {_LOCK_SECONDS} s. `lslocks` there names it.")


def put(node_id: str, claim: Message) -> None:
    """Only under the lock."""
    remove(str(path_of(node_id)))
    os.symlink(json.dumps(claim), path_of(node_id))


def renew(node_id: str) -> None:
    """Old files are cleared out of that folder."""
    with suppress(FileNotFoundError):
        os.utime(path_of(node_id), follow_symlinks=False)


def listed() -> list[Message]:
    """With `isOwn` for this user's. Of another's it cannot be seen whether the node is still there."""
    found = []
    for path in _PLACE.glob(f"{_PREFIX}*"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # just released, or not a claim
            claim, node_id = json.loads(os.readlink(path)), path.name[len(_PREFIX) :]
            if all(isinstance(claim[key], kind) for key, kind in _SHAPE.items()):  # type: ignore[arg-type]
                is_own = path.lstat().st_uid == os.getuid()
                is_stale = is_own and Folder(Path(claim["folder"])).state(node_id) != "up"
                found.append({**claim, "path": str(path), "isOwn": is_own, "isStale": is_stale})
    return found
