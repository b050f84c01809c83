"""Makes the nodes of a job group known by name, through /etc/hosts."""

from __future__ import annotations

import subprocess
from typing import TYPE_CHECKING

from ..protocol.wire import AgentError
from .paths import NodeState

if TYPE_CHECKING:
    from ..protocol.messages import Settings

HOSTS = "/etc/hosts"
_MARK = "# skyiac"


def make_known(state: NodeState, settings: Settings) -> None:
    """The file is written in place, since a container or a running job has it mounted."""
    with open(HOSTS) as file:
        lines = [line for line in file.read().splitlines() if not line.endswith(_MARK)]
    lines += [f"{address} {name} {_MARK}" for name, address in settings["peers"].items()]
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
