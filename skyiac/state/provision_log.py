"""The provisioning log: what was done to a stack's nodes, line by line, for `logs --provision`."""

import threading
import time
from contextlib import suppress
from typing import Self

from skyiac.errors import SkyiacError
from skyiac.record import Record
from skyiac.state.errors import UnreadableError
from skyiac.state.ledger import parse_stored
from skyiac.state.stack import StackState

_KEY = "provision.json"
_KEPT_LINES = 2000
# Some object stores accept only one write a second to the same object.
_PAUSE_SECONDS = 1.0


class Line(Record):
    number: int
    at: float
    task: str | None
    text: str


class _Log(Record):
    format_version: int = 1
    lines: list[Line] = []


def read_lines(stack: StackState) -> list[Line]:
    key = stack.key(_KEY)
    raw = stack.store.read(key)
    return [] if raw is None else parse_stored(_Log.model_validate_json, raw, key).lines


class ProvisionLog:
    """Appends to the log in the background, so that no step waits for a write. The caller holds the stack's lock."""

    def __init__(self, stack: StackState) -> None:
        self._stack = stack
        self._lines: list[Line] | None = None
        self._lines_lock = threading.Lock()
        self._has_new_lines, self._is_closed = threading.Event(), threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, daemon=True)

    def add(self, task: str | None, text: str) -> None:
        with self._lines_lock:
            lines = self._earlier_lines() if self._lines is None else self._lines
            line = Line(number=lines[-1].number + 1 if lines else 1, at=time.time(), task=task, text=text)
            self._lines = [*lines[1 - _KEPT_LINES :], line]
        self._has_new_lines.set()

    def _earlier_lines(self) -> list[Line]:
        """Reads the stored lines.

        An unreadable log is copied to another key and restarted, so that it stops no command.
        """
        try:
            return read_lines(self._stack)
        except UnreadableError:
            with suppress(OSError):
                raw = self._stack.store.read(self._stack.key(_KEY)) or b""
                self._stack.store.write(self._stack.key(f"{_KEY}.unreadable-{int(time.time())}"), raw)
            return []

    def __enter__(self) -> Self:
        self._writer.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Returns once the last line is written."""
        self._is_closed.set()
        self._has_new_lines.set()
        self._writer.join()

    def _keep_writing(self) -> None:
        written = None
        while not (self._is_closed.is_set() and self._lines is written):
            if not self._is_closed.is_set():
                self._has_new_lines.wait()
                self._has_new_lines.clear()
            if (lines := self._lines) is not None and lines is not written:
                # A log that cannot be written must not stop an apply halfway.
                with suppress(OSError, SkyiacError):
                    self._stack.store.write(self._stack.key(_KEY), _Log(lines=lines).model_dump_json().encode())
                written = lines
                self._is_closed.wait(_PAUSE_SECONDS)
