"""Records what each node has reserved on this host, in a folder that all of its users can read.

A reservation is a symbolic link whose target is JSON. So it appears atomically, and anyone can read it whatever the
umask. The folder's sticky bit keeps other users from removing it.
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
    """Locks the folder itself, so that no file is left. The lock ends with this process or the returned descriptor."""
    descriptor, deadline = os.open(_PLACE, os.O_RDONLY), time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        time.sleep(0.05)
    os.close(descriptor)
    raise AgentError(f"another program has kept {_PLACE} locked for {_LOCK_SECONDS} s. `lslocks` there names it.")


def put(node_id: str, reservation: Message) -> None:
    """Writes a node's reservation. The caller must have the lock."""
    remove(str(path_of(node_id)))
    os.symlink(json.dumps(reservation), path_of(node_id))


def renew(node_id: str) -> None:
    """Updates the reservation's timestamp, since systems delete old files from /var/tmp."""
    with suppress(FileNotFoundError):
        os.utime(path_of(node_id), follow_symlinks=False)


def listed() -> list[Message]:
    """Returns all reservations, with `isOwn` set on this user's. Only those can be checked for `isStale`."""
    found = []
    for path in _PLACE.glob(f"{_PREFIX}*"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # The link was just removed, or is no reservation.
            reservation, node_id = json.loads(os.readlink(path)), path.name[len(_PREFIX) :]
            if all(isinstance(reservation[key], kind) for key, kind in _SHAPE.items()):  # type: ignore[arg-type]
                is_own = path.lstat().st_uid == os.getuid()
                is_stale = is_own and Folder(Path(reservation["folder"])).state(node_id) != "up"
                found.append({**reservation, "path": str(path), "isOwn": is_own, "isStale": is_stale})
    return found
