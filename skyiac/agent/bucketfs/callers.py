"""Reads from /proc what a file system needs to know about the process behind a request."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

_EXIT_STATUS = 49  # in /proc/PID/stat, counted from the field after the command's name


def has_open_for_writing(pid: int, source: str, inode: int) -> bool:
    """`source` is the mount's name in mountinfo. False if that cannot be told, as before Linux 5.14."""
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fdinfo"):
            fields = _fields(f"/proc/{pid}/fdinfo/{descriptor}")
            if fields.get("ino") == str(inode) and int(fields["flags"], 8) & os.O_ACCMODE:
                with open(f"/proc/{pid}/mountinfo", errors="replace") as mounts:
                    if any(line.startswith(f"{fields['mnt_id']} ") and f" {source} " in line for line in mounts):
                        return True
    return False


def is_killed(pid: int) -> bool:
    """True if a signal is ending the process, which cannot go while a request of its own is unanswered."""
    if int(_fields(f"/proc/{pid}/status").get("SigPnd", "0"), 16) & 1 << (signal.SIGKILL - 1):
        return True
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        return os.WIFSIGNALED(int(file.read().rpartition(b")")[2].split()[_EXIT_STATUS]))
    return False


def _fields(path: str) -> dict[str, str]:
    with suppress(OSError), open(path, errors="replace") as file:
        return {key: value.strip() for key, _, value in (line.partition(":") for line in file)}
    return {}
