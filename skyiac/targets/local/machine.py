"""What this machine has."""

import os
import shutil
import socket
import subprocess
from functools import cache
from pathlib import Path

from skyiac.targets.api.gpus import Gpu, listed_in
from skyiac.targets.hosts.on_node.abilities import GPU_QUERY, memory_gb


def free_disk_gb(folder: Path) -> float:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free / 2**30


def gpus() -> tuple[list[Gpu], str]:
    """Those that this shell may use, and why there are none if so."""
    if not (program := shutil.which("nvidia-smi")):
        return [], "nvidia-smi is not on the PATH"
    found, why = _listed(program, os.stat(program).st_mtime_ns, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return list(found), why


@cache
def _listed(program: str, _version: int, visible: str | None) -> tuple[list[Gpu], str]:
    """It may take a second, and every task of a stack asks."""
    query = [program, *GPU_QUERY]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"nvidia-smi failed: {error}"
    if answer.returncode:
        return [], f"nvidia-smi failed: {(answer.stdout + answer.stderr).strip().partition(chr(10))[0]}"
    allowed = None if visible is None else [name.strip() for name in visible.split(",") if name.strip()]
    found = [
        gpu
        for gpu in listed_in(answer.stdout, memory_gb())
        if allowed is None or any(name == gpu.index or gpu.uuid.startswith(name) for name in allowed)
    ]
    return found, "nvidia-smi lists none" if allowed is None else f"CUDA_VISIBLE_DEVICES is '{visible}'"


def has_loopback_range() -> bool:
    """Linux answers on all of 127.0.0.0/8, macOS on 127.0.0.1 alone."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.2", 0))
        except OSError:
            return False
    return True
