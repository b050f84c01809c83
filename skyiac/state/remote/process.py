"""Identifies a process, so that another process on the same machine can tell for certain whether it is alive."""

import os
from pathlib import Path

from skyiac.record import Record


class Process(Record):
    space: str
    """The boot, PID namespace and user within which `pid` is valid.

    A host name would not do, as containers share them.
    """
    pid: int
    started: str

    @classmethod
    def this(cls) -> "Process | None":
        """Returns the current process, or None on a system without /proc."""
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            # The user id is included because other users' processes may be hidden.
            space = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
            started = _start_time(os.getpid())
        except OSError:
            return None
        return cls(space=space, pid=os.getpid(), started=started) if started else None

    def is_alive(self) -> bool | None:
        """Returns None if the process is not visible from here.

        It also returns None for the calling process, which is alive whether or not it still holds a lock.
        """
        caller = Process.this()
        if caller is None or caller.space != self.space or caller == self:
            return None
        return _start_time(self.pid) == self.started


def _start_time(pid: int) -> str | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == b"Z" else fields[19].decode()
