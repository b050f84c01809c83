"""Runs commands on a machine over one shared OpenSSH connection, and keeps the stack's key files for that."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from skyiac import folders
from skyiac.agent.node.paths import read_json, write_json
from skyiac.errors import SkyiacError
from skyiac.names import digest
from skyiac.targets.api import openssh
from skyiac.transport import Stream, SubprocessTransport, UnreachableError

_IDLE_SECONDS = 120


@dataclass(frozen=True)
class Login:
    owner: str
    name: str
    node_id: str
    """Host keys are remembered by this id, since a cloud reuses addresses."""
    user: str
    address: str
    proxy_command: str
    port: int = 22

    def as_root(self, *argv: str) -> list[str]:
        """A machine that is entered as root may have no sudo."""
        return list(argv) if self.user == "root" else ["sudo", "-n", *argv]


@dataclass(frozen=True)
class SshTransport:
    login: Login
    container: str | None = None

    def open(self, argv: Sequence[str]) -> Stream:
        self.reach()
        return SubprocessTransport(os.environ).open(self._command(argv, terminal=False))

    def attach(self, argv: Sequence[str]) -> int:
        self.reach()
        return SubprocessTransport(os.environ).attach(self._command(argv, terminal=os.isatty(0) and os.isatty(1)))

    def reach(self) -> None:
        """Opens the shared connection, unless it is open."""
        login, error_text = self.login, self._connect()
        if error_text and openssh.KEY_HAS_CHANGED in error_text:
            known_hosts = shlex.quote(str(folder_of(login.owner) / "known_hosts"))
            raise SkyiacError(
                f"{login.name} at {login.address} has another host key than before, so it may be another machine. "
                f"If you changed the key, run: ssh-keygen -R {login.node_id} -f {known_hosts}"
            )
        if error_text:
            last = error_text.splitlines()[-1].rstrip(".")
            raise UnreachableError(f"Cannot reach {login.name} by SSH: {last}.")

    def _connect(self) -> str | None:
        if not (folder_of(self.login.owner) / "key").exists():
            raise SkyiacError(
                "The stack's SSH key could not be read from the state. Set PULUMI_CONFIG_PASSPHRASE. If that is set, "
                "check that the disk has room."
            )
        if not self.login.address:
            return "it has no public address. Set use_internal_ips, with ssh_proxy_command if need be"
        return openssh.share(self._ssh, self._socket(), _IDLE_SECONDS)

    def _command(self, argv: Sequence[str], *, terminal: bool) -> list[str]:
        if self.container:
            flags = ["-it", "--env", f"TERM={os.environ.get('TERM', 'xterm')}"] if terminal else ["-i"]
            argv = self.login.as_root("docker", "exec", *flags, self.container, *argv)
        return [*self._ssh("-t" if terminal else "-T", "-o", "ControlMaster=no"), f"exec {shlex.join(argv)}"]

    def _ssh(self, *flags: str) -> list[str]:
        login, folder = self.login, folder_of(self.login.owner)
        options = {
            "User": login.user,
            "Port": str(login.port),
            "IdentityFile": openssh.quoted(folder / "key"),
            "IdentitiesOnly": "yes",
            "BatchMode": "yes",
            "HostKeyAlias": login.node_id,
            "UserKnownHostsFile": openssh.quoted(folder / "known_hosts"),
            "StrictHostKeyChecking": "accept-new",
            "CheckHostIP": "no",
            "ControlPath": str(self._socket()),
            "ConnectTimeout": "15",
            **openssh.KEEP_ALIVE,
            "LogLevel": "ERROR",
            **({"ProxyCommand": login.proxy_command} if login.proxy_command else {}),
        }
        # The user's own config could forward their agent to the node, or run a command there.
        return ["ssh", "-F", "/dev/null", *openssh.flags_for(options), *flags, "--", login.address]

    def _socket(self) -> Path:
        return Path(f"{_sockets(self.login.owner)}-{digest(vars(self.login))[:16]}")


def hang_up(owner: str) -> None:
    """Ends a stack's shared connections."""
    start = _sockets(owner)
    for path in start.parent.glob(f"{start.name}-*"):
        if path.is_socket() and shutil.which("ssh"):
            subprocess.run(
                ["ssh", "-F", "/dev/null", "-S", path, "-O", "exit", "node"], capture_output=True, check=False
            )
        path.unlink(missing_ok=True)


def _sockets(owner: str) -> Path:
    """Returns the prefix of the paths of a stack's control sockets."""
    return openssh.sockets() / digest(str(folder_of(owner)))[:12]


def folder_of(owner: str) -> Path:
    return folders.home() / "ssh" / owner


def write_key(owner: str, public_key: str, reveal: Callable[[], str]) -> None:
    """Writes the stack's private key where OpenSSH can read it. Anyone who may decrypt the state can do this."""
    folder = folder_of(owner)
    if read_json(str(folder / "public-key.json")) != public_key or not (folder / "key").exists():
        private_key = reveal()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The file is renamed into place, since ssh would retry a partly written key until it timed out.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            (key := Path(staging, "key")).touch(mode=0o600)
            key.write_text(private_key)
            key.replace(folder / "key")
        write_json(str(folder / "public-key.json"), public_key)


def forget_key(owner: str) -> None:
    if folder_of(owner).exists():
        hang_up(owner)
        shutil.rmtree(folder_of(owner), ignore_errors=True)
