"""Probes a machine's hardware, and what an ordinary user may do on it."""

from __future__ import annotations

import os
import shutil
import socket
import sys
from contextlib import suppress

GPU_QUERY = ("--query-gpu=index,uuid,name,memory.total", "--format=csv,noheader,nounits")
MEMORY_SLACK = 1.07
"""The kernel keeps some memory for itself, so a 16 GB machine reports less than 16."""

_MOUNT_PROBE = """
import sys
sys.path.insert(0, sys.argv[1])
from agent.node import path_mapping as mounts
from agent.protocol import wire
try:
    mounts.enter(sys.argv[2], ["/skyiac-probe"])
except wire.AgentError as error:
    sys.exit(str(error))
"""


def cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def memory_gb() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30


def own_address(likely: str, peer: str) -> str:
    """Returns the address at which other machines reach this one.

    That is the address of `likely`, unless it is a loopback or link-local one. Otherwise it is the address of the
    interface that routes to `peer`.
    """
    with suppress(OSError, UnicodeError):
        found = str(socket.getaddrinfo(likely, None, type=socket.SOCK_STREAM)[0][4][0])
        if not found.startswith(("127.", "::1", "fe80:")):
            return found
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # Connecting a UDP socket only picks a route, and sends nothing.
        return str(probe.getsockname()[0])
    return "127.0.0.1"


def why_no_fuse(path: str | None = None) -> str | None:
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "/dev/fuse cannot be opened"
    return None if shutil.which("fusermount3", path=path) else "the package fuse3 is not installed"


def why_no_mount_namespace() -> str | None:
    import subprocess
    import tempfile

    from skyiac import agent

    if not sys.platform.startswith("linux"):
        return "this system has no mount namespaces"
    with tempfile.TemporaryDirectory(prefix="skyiac-") as scratch:
        root = os.path.join(scratch, "root")
        os.mkdir(root)
        package_parent = os.path.dirname(os.path.dirname(agent.__file__))
        probe = [sys.executable, "-I", "-S", "-c", _MOUNT_PROBE, package_parent, root]
        answer = subprocess.run(probe, capture_output=True, text=True, check=False)
    return f"skyiac {answer.stderr.strip()}" if answer.returncode else None


def is_a_folder(path: str) -> bool:
    return os.path.isdir(path)


def own_python() -> str:
    """Returns the base interpreter of this virtual environment, which outlives the environment."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))
