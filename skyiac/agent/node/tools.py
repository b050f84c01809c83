"""Gives a node what scripts take for granted: common commands that its image lacks, and the names of its peers."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from typing import TYPE_CHECKING

from ..protocol.wire import AgentError
from .paths import NodeState

if TYPE_CHECKING:
    from ..protocol.messages import Settings

HOSTS = "/etc/hosts"
_HOSTS_MARK = "# skyiac"

_PACKAGES = {
    **{name: name for name in ("git", "curl", "wget", "rsync", "unzip", "make")},
    **dict.fromkeys(("gcc", "g++"), "build-essential"),
    **dict.fromkeys(("pip", "pip3"), "python3-pip"),
    "ssh": "openssh-client",
}

_PROFILE = """\
export PATH="$HOME/.local/bin:$PATH":{bin}
export PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore  # the node is the task's own
if [ -d /usr/local/nvidia/lib64 ]; then  # where GKE puts the driver
  export PATH="$PATH:/usr/local/nvidia/bin"
  export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}/usr/local/nvidia/lib64"
fi
if conda=$(type -P conda) && [ -f "${{conda%/*/*}}/etc/profile.d/conda.sh" ]; then
  . "${{conda%/*/*}}/etc/profile.d/conda.sh"
  export CONDA_ALWAYS_YES=true
fi
unset conda
if [ -f {folder}/target-profile ]; then . {folder}/target-profile; fi
"""

# This shim comes last on the PATH, so it finds itself until the real command is installed.
_ON_FIRST_USE = """\
if [ "$(command -v {name})" = "$0" ]; then
  echo "skyiac: the image has no {name}, so {package} is being installed." >&2
  {installer} {package} >&2 </dev/null
fi
[ "$(hash -r; command -v {name})" != "$0" ] ||
  {{ echo "skyiac: {name} is missing. Use an image that has it." >&2; exit 127; }}
hash -r
exec {name} "$@"
"""

_UV = """\
[ -x {folder}/bin/uv ] || pip install --quiet --target {folder} uv >&2 </dev/null || exit
exec {folder}/bin/"${{0##*/}}" "$@"
"""

_SUDO = """\
[ "$(id -u)" = 0 ] || { echo "skyiac: the image has no sudo, and its user is not root." >&2; exit 126; }
while :; do case ${1-} in -[EHnS]) shift ;; *) break ;; esac; done
exec env "$@"
"""


def install_shims(state: NodeState, profile: str, installer: str) -> None:
    if os.path.exists(profile):
        return
    folder = os.path.join(state.folder, "bin")
    python = f'exec {shlex.quote(os.path.realpath(sys.executable))} "$@"\n'
    scripts = {
        **{
            name: _ON_FIRST_USE.format(name=name, package=package, installer=shlex.quote(installer))
            for name, package in _PACKAGES.items()
        },
        **dict.fromkeys(("uv", "uvx"), _UV.format(folder=shlex.quote(os.path.join(state.folder, "uv")))),
        "python": 'exec python3 "$@"\n',
        "python3": python,
        "sudo": _SUDO,
    }
    os.makedirs(folder, exist_ok=True)
    for name, script in scripts.items():
        with open(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o755), "w") as file:
            file.write("#!/bin/sh\n" + script)
    with open(profile, "w") as file:
        file.write(_PROFILE.format(bin=shlex.quote(folder), folder=shlex.quote(state.folder)))


def write_hosts(state: NodeState, settings: Settings) -> None:
    """Adds the nodes of a job group to /etc/hosts.

    It writes in place, since a container or job has the file mounted.
    """
    with open(HOSTS) as file:
        lines = [line for line in file.read().splitlines() if not line.endswith(_HOSTS_MARK)]
    lines += [f"{address} {name} {_HOSTS_MARK}" for name, address in settings["peers"].items()]
    text = "\n".join(lines) + "\n"
    try:
        with open(state.hosts if settings["mount_root"] else HOSTS, "w") as file:
            file.write(text)
    except OSError:
        command = ["sh", "-c", f"sudo -n tee {HOSTS}"]
        if subprocess.run(command, input=text, text=True, capture_output=True, check=False).returncode:
            raise AgentError(
                f"The tasks of a job group find each other through {HOSTS}, which this node's user may not write. "
                "Run as root, or set `inter_connection: false`."
            ) from None
