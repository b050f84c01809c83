"""Runs commands on a machine as the user would: through their own SSH config, or directly on this machine."""

from __future__ import annotations

import base64
import logging
import os
import re
import shlex
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.names import digest
from skyiac.targets.api import openssh
from skyiac.transport import Stream, SubprocessTransport, UnreachableError, termination_message, within

_log = logging.getLogger(__name__)
_IDLE_SECONDS, _START_SECONDS = 1800, 90
_STREAMS_ON_A_CONNECTION = 8
"""By default sshd allows ten sessions on a connection. Two are left for the user's other commands."""
_FAILURE_SECONDS = 20
"""A host that has failed is not tried again for this long, since each attempt may take ten seconds."""
# These override the user's SSH config: a task gets no agent, X11 or port forwarding, and no extra command runs.
_ALWAYS = {
    **dict.fromkeys(("ForwardAgent", "ForwardX11", "PermitLocalCommand"), "no"),
    "ClearAllForwardings": "yes",
    "RemoteCommand": "none",
    "LogLevel": "ERROR",
    **openssh.KEEP_ALIVE,
}
_UNATTENDED = ("-o", "BatchMode=yes", "-o", "ConnectTimeout=10")
_MARK = b"\0skyiac\0"
_MARKED = ["sh", "-c", r'printf "\0skyiac\0"; exec "$@"', "sh"]

_prompting, _counting = threading.Lock(), threading.Lock()
_streams: Counter[tuple[Login, int]] = Counter()
_failures: dict[Login, tuple[float, SkyiacError]] = {}


@dataclass(frozen=True)
class Login:
    """How to log in to a machine. No `host` means this machine. A login is stored, so `~` is not expanded in it."""

    host: str | None = None
    user: str | None = None
    port: int | None = None
    identity_file: str | None = None
    config_file: str | None = None

    @classmethod
    def stored(cls, data: dict[str, Any]) -> Login:
        port = data.get("port")
        files = data.get("identityFile"), data.get("configFile")
        return cls(data.get("host"), data.get("user"), int(port) if port else None, *files)

    def to_store(self) -> dict[str, Any]:
        facts = {"host": self.host, "user": self.user, "port": self.port}
        facts |= {"identityFile": self.identity_file, "configFile": self.config_file}
        return {key: value for key, value in facts.items() if value}

    def __str__(self) -> str:
        return self.host or "this machine"

    def open(self, argv: Sequence[str], through: Sequence[str] = ()) -> Stream:
        """Starts `argv`, through the launcher `through` if given. Skips what that or a login script prints first."""
        command, release = self._prepared([*through, *_MARKED, *argv], terminal=False)
        stream = _Releasing(SubprocessTransport(os.environ).open(command), release)
        seen = b""
        with within(_START_SECONDS, stream, str(self)):
            while not seen.endswith(_MARK):
                if not (byte := stream.reader.read(1)):
                    raise UnreachableError(f"Cannot run a command on {self}: {termination_message(stream)}.")
                seen = seen[-len(_MARK) :] + byte
        return stream

    def attach(self, argv: Sequence[str]) -> int:
        command, release = self._prepared(argv, terminal=has_terminal())
        try:
            return SubprocessTransport(os.environ).attach(command)
        finally:
            release()

    def _prepared(self, argv: Sequence[str], *, terminal: bool) -> tuple[list[str], Callable[[], None]]:
        if self.host is None:
            return list(argv), lambda: None
        with _counting:
            number = next(n for n in range(1 << 16) if _streams[self, n] < _STREAMS_ON_A_CONNECTION)
            _streams[self, number] += 1

        def release() -> None:
            with _counting:
                _streams[self, number] -= 1

        try:
            ssh = self._connected(number)
        except BaseException:
            release()
            raise
        # The login shell may be csh or fish, which quote in other ways. All read this line alike.
        script = base64.b64encode(os.fsencode(f"exec {shlex.join(argv)}")).decode()
        line = f"""exec sh -c 'eval "$(echo {script} | base64 -d)"'"""
        return [*ssh("-t" if terminal else "-T", "-o", "ControlMaster=no", *_UNATTENDED), line], release

    def _connected(self, number: int) -> Callable[..., list[str]]:
        if number == 0 and openssh.is_open(self._ssh):  # Reuse a master connection that the user has open.
            return self._ssh
        socket = openssh.sockets() / digest([str(Path.home()), self.to_store(), number])[:24]
        ssh, may_ask = partial(self._ssh, "-o", f"ControlPath={socket}"), _may_ask()
        with _prompting if may_ask else threading.Lock():
            failed_at, error = _failures.get(self, (-_FAILURE_SECONDS, None))
            if error and time.monotonic() - failed_at < _FAILURE_SECONDS and not socket.exists():
                raise error
            if error_text := openssh.share(
                partial(ssh, *self._timeouts(may_ask)), socket, _IDLE_SECONDS, may_ask=may_ask
            ):
                _log.debug("ssh to %s failed: %s", self, error_text)
                _failures[self] = time.monotonic(), self._explained(error_text, may_ask)
                raise _failures[self][1]
        return ssh

    def _timeouts(self, may_ask: bool) -> Sequence[str]:
        """Allows more time behind a jump host, since the timeout keeps running while it asks for a second factor."""
        if not (may_ask or "SSH_ASKPASS" in os.environ):
            return _UNATTENDED
        settings = subprocess.run(self._ssh("-G"), capture_output=True, check=False).stdout
        return "-o", f"ConnectTimeout={180 if re.search(b'^proxy(jump|command) ', settings, re.MULTILINE) else 10}"

    def _ssh(self, *flags: str) -> list[str]:
        return ["ssh", *openssh.flags_for(_ALWAYS), *flags, *self._own_flags(), "--", self.host or ""]

    def _own_flags(self) -> list[str]:
        flags = ["-F", os.path.expanduser(self.config_file)] if self.config_file else []
        flags += ["-l", self.user] if self.user else []
        flags += ["-p", str(self.port)] if self.port else []
        return flags + (["-o", f"IdentityFile={openssh.quoted(self.identity_file)}"] if self.identity_file else [])

    def _explained(self, error_text: str, could_ask: bool) -> SkyiacError:
        by_hand, lines = shlex.join(["ssh", *self._own_flags(), str(self)]), error_text.splitlines()
        if openssh.KEY_HAS_CHANGED in error_text:
            remove = next((line.strip() for line in lines if "ssh-keygen -f" in line), f"ssh-keygen -R {self}")
            return SkyiacError(
                f"{self} has another host key than before, so it may be another machine. If you know why, run "
                f"`{remove}`, and then `{by_hand}` to accept the new one."
            )
        if "Host key verification failed" in error_text:
            return SkyiacError(f"The host key of {self} is not known. Run `{by_hand}` once, to check and accept it.")
        if denied := next((line for line in lines if "Permission denied" in line or "Too many auth" in line), None):
            advice = "" if could_ask else " For a password or a second factor, run this on a terminal."
            return SkyiacError(f"{self} refused the login: {denied.rstrip('.')}. See that `{by_hand}` works.{advice}")
        cause = next((line for line in lines if line.startswith(("ssh:", "channel "))), lines[-1]).rstrip(".")
        return UnreachableError(f"Cannot reach {self}: {cause}. See that it is on, and that `{by_hand}` works.")


class _Releasing:
    def __init__(self, stream: Stream, release: Callable[[], None]) -> None:
        self.reader, self.writer, self._stream, self._releases = stream.reader, stream.writer, stream, [release]

    def close(self) -> str:
        error_text = self._stream.close()
        while self._releases:
            self._releases.pop()()
        return error_text


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(1)


def _may_ask() -> bool:
    """Whether ssh can prompt on a terminal. The Pulumi plugin never can, and reuses its client's connections."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
