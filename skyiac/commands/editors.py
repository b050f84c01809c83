"""Lets OpenSSH, and so an editor's remote mode, reach a node through skyiac's own transport."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from skyiac import folders
from skyiac.agent.protocol import operations as ops
from skyiac.commands.access import usable_node
from skyiac.errors import SkyiacError
from skyiac.executor.bundle import role_command
from skyiac.executor.connection import Connection
from skyiac.names import ascii_name
from skyiac.planner.lookup import Reference
from skyiac.plugins import descriptors
from skyiac.targets.api.nodes import Node
from skyiac.targets.api.target import Target

# An editor started from a desktop lacks the shell's variables, so the entry sets these. None is a secret.
_FORWARDED_VARIABLES = ("SKYIAC_HOME", "SKYIAC_STATE", "SKYIAC_CACHE", "PATH")

_ENTRY = """\
Host {host}
  User {user}
  IdentityFile "{key}"
  IdentitiesOnly yes
  # The way to the node is authenticated already, and each new node has a new host key.
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  LogLevel ERROR
  ProxyCommand sh -c {proxy}
"""


def ssh_config(task: Reference, *, rank: int = 0) -> str:
    """Returns an entry for ~/.ssh/config that reaches the node. The entry stays valid when the nodes are replaced."""
    target, node = _remote_node(task, rank)
    with Connection(target, node) as connection:
        user = connection.request(ops.USER({}))["name"]
    logins = [name for descriptor in descriptors().values() for name in descriptor.login_variables]
    variables = [f"{name}={os.environ[name]}" for name in (*_FORWARDED_VARIABLES, *logins) if name in os.environ]
    argv = ["env", *variables, sys.executable, "-P", "-m", "skyiac", "ssh", str(task), "--rank", str(rank), "--stdio"]
    proxy = shlex.quote(f"cd {shlex.quote(os.getcwd())} && exec {shlex.join(argv)}")
    host = ascii_name(str(task)).replace("/", "-") + (f"-worker{rank}" if rank else "")
    escaped = {"key": str(_ensure_key()).replace("%", "%%"), "proxy": proxy.replace("%", "%%")}
    return _ENTRY.format(host=host, user=user, **escaped)


def serve_ssh(task: Reference, *, rank: int = 0) -> int:
    """Connects standard input and output to an sshd on the node, as OpenSSH's ProxyCommand. Returns the exit code."""
    target, node = _remote_node(task, rank)
    Connection(target, node).close()
    public_key = _ensure_key().with_suffix(".pub").read_text().strip()
    return target.connect(node).attach(role_command(node.agent_location, "sshd", public_key))


def _remote_node(task: Reference, rank: int) -> tuple[Target, Node]:
    target, node = usable_node(task, rank)
    if target.runs_on_this_machine:
        raise SkyiacError(
            f"{task} is on this machine, so an editor needs no SSH. `skyiac ssh {task} -- pwd` prints its folder."
        )
    return target, node


def _ensure_key() -> Path:
    """Returns the path of skyiac's private key for editors, and generates the key on first use."""
    path = folders.home() / "ssh" / "key"
    if not path.with_suffix(".pub").exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        argv = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "skyiac", "-f", str(path)]
        try:
            subprocess.run(argv, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SkyiacError(f"ssh-keygen could not make {path}: {error}. Install OpenSSH's client.") from error
    return path
