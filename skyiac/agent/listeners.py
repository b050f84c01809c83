"""Who listens on a port of this machine, so that another program's answer is never taken for a job's."""

from __future__ import annotations

import ipaddress
import os
import socket
import sys
from contextlib import suppress
from typing import Iterator

from . import processes

_LISTENING = "0A"
_CONTAINER_PROXIES = (b"docker-proxy", b"rootlessport", b"rootlesskit", b"slirp4netns", b"pasta", b"conmon")


def is_anothers(address: str, port: int, steps: list[str], *, is_shared_machine: bool) -> bool:
    """`steps` are the scripts whose processes count as the job's. False where the system does not tell."""
    sockets = _sockets_for(address, port)
    if not sockets:
        return False
    own = {pid for script in steps for pid in processes.find(processes.STEP_VARIABLE, script)}
    if not (unknown := sockets.keys() - {name for pid in own for name in _open_files(pid)}):
        return False
    others = (pid for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if pid not in own)
    holders = [pid for pid in others if unknown.intersection(_open_files(pid))]
    # A job may have had its server started for it, by Docker, sudo or systemd.
    if not holders:
        return is_shared_machine and any(sockets[name] != 0 for name in unknown)
    return any(_is_of_a_job(pid) or not _serves_a_container(pid) for pid in holders)


def _sockets_for(address: str, port: int) -> dict[str, int]:
    """Those that a connection would reach, each with its user's id."""
    exact, wildcard = {}, {}
    with suppress(OSError):
        wanted = ipaddress.ip_address(socket.getaddrinfo(address, port)[0][4][0])
        for fields in _table():
            host, _, listening_on = fields[1].partition(":")
            if fields[3] == _LISTENING and int(listening_on, 16) == port:
                words = (int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8))
                bound = ipaddress.ip_address(b"".join(words))
                if wanted in (bound, getattr(bound, "ipv4_mapped", None)):
                    exact[f"socket:[{fields[9]}]"] = int(fields[7])
                elif bound.is_unspecified:
                    wildcard[f"socket:[{fields[9]}]"] = int(fields[7])
    return exact or wildcard


def _table() -> Iterator[list[str]]:
    for name in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), open(f"/proc/net/{name}") as file:
            yield from map(str.split, file.readlines()[1:])


def _open_files(pid: int) -> Iterator[str]:
    with suppress(OSError):  # it has ended, or is another user's
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{descriptor}")


def _is_of_a_job(pid: int) -> bool:
    return f"\0{processes.STEP_VARIABLE}=".encode() in b"\0" + processes.proc_file(str(pid), "environ")


def _serves_a_container(pid: int) -> bool:
    with suppress(OSError):
        if os.readlink(f"/proc/{pid}/ns/pid") != os.readlink("/proc/self/ns/pid"):
            return True
    return processes.proc_file(str(pid), "comm").startswith(_CONTAINER_PROXIES)
