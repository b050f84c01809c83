"""Serves one SSH connection over standard input and output, for editors. Nothing listens on a port."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
import subprocess
import sys

from ..node.paths import NodeState, lock
from ..run.shell import profile_script

_CONFIG = """\
HostKey {folder}/host-key
AuthorizedKeysFile {keys}
PasswordAuthentication no
PermitRootLogin prohibit-password
StrictModes no
UsePAM no
PidFile none
Subsystem sftp internal-sftp
SetEnv {variables}
"""


def main(state: NodeState, public_key: str) -> None:
    settings, folder = state.settings(), os.path.join(state.folder, "ssh")
    lock(state.shell_open, fcntl.LOCK_SH)
    os.makedirs(folder, exist_ok=True)
    exclusive_lock = lock(os.path.join(folder, "lock"), fcntl.LOCK_EX)
    sshd = _find() or _install(settings["installer"])
    if not os.path.exists(f"{folder}/host-key"):
        _run_quietly("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", f"{folder}/host-key")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    os.close(exclusive_lock)
    keys, config = (f"{folder}/{name}-{os.getpid()}" for name in ("keys", "config"))
    # sshd starts a session with no variables, so it is given those of the image and the profile, as a job is.
    script = f"exec 3>&1 >&2\n{profile_script(settings)}env -0 >&3"
    listing = subprocess.check_output(["bash", "-c", script], stdin=subprocess.DEVNULL)
    plain = (entry for entry in os.fsdecode(listing).split("\0") if re.fullmatch(r"[A-Z]\w*=[^\"\\\n]*", entry))
    variables = " ".join(f'"{entry}"' for entry in plain if not entry.startswith(("PWD=", "SHLVL=", "TERM=")))
    for path, text in ((keys, public_key), (config, _CONFIG.format(folder=folder, keys=keys, variables=variables))):
        with open(path, "w", errors="surrogateescape") as file:
            file.write(text + "\n")
    code = subprocess.call([sshd, "-i", "-e", "-o", "LogLevel=ERROR", "-f", config])
    os.unlink(keys)
    os.unlink(config)
    sys.exit(code)


def _find() -> str | None:
    return shutil.which("sshd", path=os.environ.get("PATH", "") + ":/usr/sbin:/usr/local/sbin")


def _install(installer: str | None) -> str:
    print("skyiac: installing openssh-server on the node, which happens once.", file=sys.stderr, flush=True)
    if installer:
        _run_quietly(installer, "openssh-server")
    return _find() or sys.exit("skyiac: sshd could not be installed. Use an image that has openssh-server.")


def _run_quietly(*argv: str) -> None:
    """Runs a command without standard input and output, which belong to the SSH connection."""
    subprocess.call(argv, stdin=subprocess.DEVNULL, stdout=sys.stderr)
