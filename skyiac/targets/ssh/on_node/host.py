"""What a client may ask of a host."""

from __future__ import annotations

import os
import platform
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Sequence

from skyiac.agent.node.paths import read_json, remove, write_json
from skyiac.agent.protocol.wire import AgentError, Message
from skyiac.targets.hosts.on_node import abilities, shims
from skyiac.targets.hosts.on_node.folder import Folder, is_left, remove_if_empty
from skyiac.targets.hosts.on_node.serve import require_user, user
from skyiac.targets.ssh.on_node import claims

_USE_QUERY = ("--query-compute-apps=gpu_uuid,used_memory", "--format=csv,noheader,nounits")
_BUSY_MEBIBYTES = 1024
"""A desktop's own programs take less."""
GPUS = "gpus"
"""In a node's folder: the indices of those that it has claimed."""
_ANY_OTHER_NETWORK = "192.0.2.1"

_locks: list[int] = []


def _machine() -> str:
    machine_id = Path("/etc/machine-id")
    return f"{socket.gethostname()} {machine_id.read_text().strip() if machine_id.exists() else ''}"


def describe() -> Message:
    came_in_at = [*os.environ.get("SSH_CONNECTION", "").split()[2:3], socket.gethostname()][0]
    return {
        "machine": _machine(),
        "user": user(),
        "system": platform.system(),
        "arch": platform.machine().replace("aarch64", "arm64"),
        "cpus": abilities.cpus(),
        "memory_gb": abilities.memory_gb(),
        "address": abilities.own_address(came_in_at, _ANY_OTHER_NETWORK),
        "gpu_list": (gpu_list := _nvidia_smi(abilities.GPU_QUERY)),
        "busy": _busy_gpus() if gpu_list else [],
        "claims": [claim for claim in claims.listed() if not claim["isStale"]],
    }


def _nvidia_smi(query: tuple[str, ...]) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", *query]
        return subprocess.check_output(
            command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, timeout=30
        )
    return ""


def _busy_gpus() -> list[str]:
    used: dict[str, int] = {}
    for uuid, _, mebibytes in (line.partition(", ") for line in _nvidia_smi(_USE_QUERY).splitlines()):
        used[uuid] = used.get(uuid, 0) + (int(mebibytes) if mebibytes.isdigit() else _BUSY_MEBIBYTES)
    return [uuid for uuid in used if used[uuid] >= _BUSY_MEBIBYTES]


def lock() -> Message:
    """Until `unlock`, or the end of the connection, the answer stays true."""
    if not _locks:
        _locks.append(claims.lock())
    for claim in claims.listed():
        if claim["isStale"]:
            remove(claim["path"])
    return describe()


def unlock() -> None:
    while _locks:
        os.close(_locks.pop())


def _stack_folder(owner: str) -> Path:
    return Path.home() / ".skyiac" / "nodes" / owner


def take(owner: str, task: str, rank: int, node_id: str, claim: Message, gpus: list[str], allow_sudo: bool) -> Message:
    """Makes the node, or starts it again, with the GPUs of these indices."""
    from skyiac.targets.hosts.on_node.bootstrap import bootstrap

    if not _locks:
        raise AgentError("the connection broke while the host was being claimed. Run the command again.")
    node = Folder(_stack_folder(owner) / task / str(rank))
    claim = {**claim, "folder": str(node.path)}
    if node.state(node_id) == "gone":
        node.delete()
        bootstrap(node, str(Path.home()))
    permit(str(node.path), allow_sudo)
    claims.put(node_id, claim)
    (node.path / GPUS).write_text(",".join(gpus))
    write_json(str(node.record_file), {"nodeId": node_id, "machine": _machine()})
    node.start()
    return {"folder": str(node.path), "python": abilities.own_python(), "user": user()}


def permit(folder: str, allow_sudo: bool) -> None:
    node = Folder(Path(folder))
    if node.bin.is_dir():
        shims.guard_sudo(node, None if allow_sudo else ("a host that outlasts the task", "ssh"))


def look(folder: str, node_id: str, as_user: str) -> Message:
    require_user(as_user)
    node = Folder(Path(folder))
    claims.renew(node_id)
    return {"state": node.state(node_id), "has_ended_itself": node.agent.halted_by() == "down"}


def stop(folder: str, node_id: str) -> None:
    Folder(Path(folder)).halt("stop")
    remove(str(claims.path_of(node_id)))


def clear(owner: str, only: str | None = None, keep: Sequence[str] = (), as_user: str | None = None) -> list[Message]:
    """Deletes the nodes of one task, or of all but some. Returns the record of each, as far as it has one."""
    require_user(as_user or user())
    stack = _stack_folder(owner)
    own = [one for one in claims.listed() if one["isOwn"] and Path(one["folder"]).parent.parent == stack]
    found = []
    for path in sorted({*stack.glob("*/*"), *(Path(one["folder"]) for one in own)}):
        here = [one for one in own if one["folder"] == str(path)]
        # Hosts may share a home folder, and each must end its own node's processes.
        is_here = here or read_json(str(Folder(path).record_file), {}).get("machine") in (None, _machine())
        if is_here and only in (None, path.parent.name) and path.parent.name not in keep:
            found.append({**(Folder(path).record() or {}), "folder": str(path)})
            Folder(path).delete()
            for claim in here:
                remove(claim["path"])
            remove_if_empty(path.parent, up_to=stack.parent.parent)
    for task in (one for one in stack.glob("*") if only in (None, one.name) and one.name not in keep):
        remove_if_empty(task, up_to=stack.parent.parent)
    return found


OPERATIONS = (
    *(describe, lock, unlock, take, permit, look, stop, clear, is_left),
    *(abilities.why_no_mount_namespace, abilities.why_no_fuse, abilities.is_a_folder),
)
