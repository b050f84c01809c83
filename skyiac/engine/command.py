"""Spawns the Pulumi CLI for the Automation API, in a way that survives Ctrl-C."""

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from pulumi.automation import CommandError, CommandResult, EngineEvent, PulumiCommand
from semver import VersionInfo

from skyiac.engine.install import Cli
from skyiac.engine.stale_lock import kill_session
from skyiac.events import timed
from skyiac.scratch import in_use_marker
from skyiac.state.errors import LockLostError

_log = logging.getLogger(__name__)

# Only these of the user's Pulumi variables are passed on. Others could select another stack or turn checkpoints off.
_KEPT_SETTINGS = ("PULUMI_DEBUG_", "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION", "PULUMI_PLUGIN_DOWNLOAD_")


class EventLog:
    """The file to which the engine writes its events, as one line of JSON each."""

    def __init__(self, path: Path, on_event: Callable[[EngineEvent], object]) -> None:
        path.write_bytes(b"")
        self.path, self._on_event, self._offset = path, on_event, 0

    def deliver(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self._offset += len(line)
                self._on_event(EngineEvent.from_json(json.loads(line)))


class Command(PulumiCommand):
    def __init__(self, cli: Cli, on_interrupt: Callable[[int], object], check_lock: Callable[[], object]) -> None:
        # The base class would spawn the CLI to ask for its version.
        self.command, self.version = cli.path, VersionInfo(*cli.version)
        self.interrupts = 0
        self.event_log: EventLog | None = None
        self._on_interrupt, self._check_lock = on_interrupt, check_lock

    def run(
        self,
        args: list[str],
        cwd: str,
        additional_env: Mapping[str, str],
        on_output: object = None,
        on_error: object = None,
    ) -> CommandResult:
        if self.interrupts:
            raise KeyboardInterrupt
        self._check_lock()
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("PULUMI_") or name.startswith(_KEPT_SETTINGS)
        }
        own = {"PULUMI_AUTOMATION_API": "true", "SKYIAC_PYTHON": sys.executable}
        _log.debug("Starting `pulumi %s`", args[0])
        # Output goes to files, not pipes, so that the engine can finish and release its lock if this process is killed.
        with (
            timed(_log, "`pulumi %s`", args[0]),
            tempfile.TemporaryFile(dir=cwd) as stdout,
            tempfile.TemporaryFile(dir=cwd) as stderr,
            in_use_marker(Path(cwd)) as marker,
        ):
            with subprocess.Popen(
                [self.command, "--non-interactive", *args],
                cwd=cwd,
                env={**inherited, **additional_env, **own},
                # The marker is empty, and its lock protects the folder for as long as the engine lives.
                stdin=marker,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            ) as process:
                try:
                    self._supervise(process)
                except LockLostError:
                    # An engine that was asked to stop would first write its state, which it must not do without the
                    # lock.
                    process.kill()
                    kill_session(process.pid)
                    raise
            if process.returncode < 0:
                kill_session(process.pid)
            out, err = (os.pread(file.fileno(), 1 << 24, 0).decode(errors="replace") for file in (stdout, stderr))
        result = CommandResult(out, err, process.returncode)
        if result.code:
            _log.debug("The engine exited with code %d", result.code)
            raise CommandError(result)
        return result

    def _supervise(self, process: subprocess.Popen[bytes]) -> None:
        """Waits for the engine, delivering its events and forwarding interrupts.

        The engine takes one SIGINT as "finish the running steps", and a second as "stop now".
        """
        forwarded, has_ended = 0, False
        while not has_ended:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.02)
                has_ended = True
            self._check_lock()
            if forwarded < self.interrupts:
                forwarded += 1
                process.send_signal(signal.SIGINT)
                self._on_interrupt(forwarded)
            if self.event_log:
                self.event_log.deliver()

    @contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        def count(*_: object) -> None:
            self.interrupts += 1

        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main else ()
        before = {
            number: signal.signal(number, count)
            for number in numbers
            # Under nohup, SIGHUP stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
