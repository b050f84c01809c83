"""One connection of the system's OpenSSH, which many commands and processes share."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from skyiac.errors import SkyiacError

KEY_HAS_CHANGED = "IDENTIFICATION HAS CHANGED"
KEEP_ALIVE = {"ServerAliveInterval": "10", "ServerAliveCountMax": "3"}
# A proxy command outlives whichever command came first, and must not share its Ctrl-C.
_UNDISTURBED = ["sh", "-c", 'trap "" INT HUP; exec "$@"', "sh"]


def sockets() -> Path:
    """The folder for control sockets. It is not under TMPDIR, since a socket's path may have only about 100 bytes."""
    folder = Path(f"/tmp/skyiac-ssh-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise SkyiacError(f"{folder} is open to others, so it cannot hold SSH connections. Delete it.")
    return folder


def flags_for(options: dict[str, str]) -> list[str]:
    return [word for name, value in options.items() for word in ("-o", f"{name}={value}")]


def quoted(path: object) -> str:
    """Quotes a path as the value of an ssh option."""
    return '"' + str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def is_open(ssh: Callable[..., list[str]]) -> bool:
    if not shutil.which("ssh"):
        raise SkyiacError("There is no ssh on the PATH. Install OpenSSH's client.")
    return subprocess.run(ssh("-O", "check"), capture_output=True, check=False).returncode == 0


def share(ssh: Callable[..., list[str]], socket: Path, idle_seconds: int, *, may_ask: bool = False) -> str | None:
    """Opens the connection unless it is open, and returns ssh's error text. `ssh` builds a command from flags."""
    with socket.with_suffix(".lock").open("w") as lock, tempfile.TemporaryFile() as errors:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_open(ssh):
            return None
        socket.unlink(missing_ok=True)
        done = subprocess.run(
            [*_UNDISTURBED, *ssh("-M", "-N", "-f", "-o", f"ControlPersist={idle_seconds}")],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=not may_ask,
            check=False,
        )
        errors.seek(0)
        return (errors.read().decode(errors="replace").strip() or "ssh failed") if done.returncode else None
