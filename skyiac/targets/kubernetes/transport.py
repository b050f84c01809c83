"""Runs commands in a pod, with neither kubectl nor an sshd."""

import io
import json
import os
import signal
import termios
import threading
import tty
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from skyiac.targets.kubernetes.api import api_for
from skyiac.targets.kubernetes.channel import RESIZE, STDERR, STDIN, STDOUT, Exec
from skyiac.targets.kubernetes.names import Address
from skyiac.transport import Stream, UnreachableError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

# The container runs a moment before boot.sh has found its Python, or has installed one.
_ONCE_THERE = ["sh", "-c", 'until [ -x "$0" ]; do sleep 0.05; done; exec "$0" "$@"']
_BUFFER_BYTES = 1 << 16


@dataclass(frozen=True)
class PodTransport:
    pod: Address

    def open(self, argv: Sequence[str]) -> Stream:
        return _PodStream(Exec(api_for(self.pod.context), self.pod, [*_ONCE_THERE, *argv]))

    def attach(self, argv: Sequence[str]) -> int:
        terminal = os.isatty(0) and os.isatty(1)
        variables = ["env", f"TERM={os.environ.get('TERM', 'xterm')}"] if terminal else []
        run = Exec(api_for(self.pod.context), self.pod, [*variables, *argv], terminal=terminal)
        with _raw_terminal(run) if terminal else _ending_on_ctrl_c():
            threading.Thread(target=_pass_input, args=(run,), daemon=True).start()
            try:
                while output := run.receive():
                    _write_all(output[0], output[1])
            finally:
                run.close()
        if run.exit_code is None:
            raise UnreachableError(f"Lost the connection to {self.pod}. {run.failure}".strip())
        return run.exit_code


def _pass_input(run: Exec) -> None:
    with suppress(OSError):
        while data := os.read(0, _BUFFER_BYTES):
            run.send(STDIN, data)
    with suppress(OSError):
        run.end_input()


def _write_all(descriptor: int, data: bytes) -> None:
    os.set_blocking(descriptor, True)
    while data:
        data = data[os.write(descriptor, data) :]


@contextmanager
def _handling(number: int, handler: "signal._HANDLER") -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    before = signal.signal(number, handler) if is_main else None
    try:
        yield
    finally:
        if is_main:
            signal.signal(number, before)


@contextmanager
def _ending_on_ctrl_c() -> Iterator[None]:
    """Without a terminal there is no way to pass it on."""
    with _handling(signal.SIGINT, signal.default_int_handler):
        yield


@contextmanager
def _raw_terminal(run: Exec) -> Iterator[None]:
    def tell_size() -> None:
        with suppress(OSError):
            columns, rows = os.get_terminal_size(1)
            run.send(RESIZE, json.dumps({"Width": columns, "Height": rows}).encode())

    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        # From a thread, since the signal may come while this one has its turn on the socket.
        with _handling(signal.SIGWINCH, lambda *_: threading.Thread(target=tell_size, daemon=True).start()):
            tell_size()
            yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


class _Pipe(io.RawIOBase):
    def __init__(self, run: Exec) -> None:
        self._run, self._unread, self._has_ended = run, memoryview(b""), False
        self.error_text = b""

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        while not (self._unread or self._has_ended):
            output = self._run.receive()
            self._has_ended = output is None
            if output and output[0] == STDOUT:
                self._unread = memoryview(output[1])
            elif output and output[0] == STDERR:
                self.error_text = (self.error_text + output[1])[-_BUFFER_BYTES:]
        target = memoryview(buffer)
        count = min(len(target), len(self._unread))
        target[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def write(self, data: "ReadableBuffer") -> int:
        self._run.send(STDIN, payload := bytes(data))
        return len(payload)


class _PodStream:
    def __init__(self, run: Exec) -> None:
        self._run, self._output, self._input = run, _Pipe(run), _Pipe(run)
        self.reader: IO[bytes] = io.BufferedReader(self._output, _BUFFER_BYTES)
        self.writer: IO[bytes] = io.BufferedWriter(self._input, _BUFFER_BYTES)

    def close(self) -> str:
        self._input.close()  # drops what is unsent
        self._run.close()
        return self._output.error_text.decode(errors="replace").strip() or self._run.failure
