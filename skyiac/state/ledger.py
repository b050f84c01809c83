"""The append-only record of a stack: one immutable object for each entry, numbered without gaps."""

import json
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar, get_args

from pydantic import TypeAdapter, ValidationError

from skyiac.state.entries import Entry
from skyiac.state.errors import UnreadableError
from skyiac.state.history import History
from skyiac.state.store import Store

FORMAT_VERSION = 1

T = TypeVar("T")
E = TypeVar("E", bound=Entry)


def parse_stored(parse: Callable[[bytes], T], raw: bytes | None, key: str) -> T:
    """Reads one of skyiac's own objects, and tells a newer one from a damaged one."""
    if raw is None:
        raise UnreadableError(f"{key} is missing from the state")
    try:
        parsed = parse(raw)
        version = getattr(parsed, "format_version", FORMAT_VERSION)
        if version <= FORMAT_VERSION:
            return parsed
    except (ValidationError, ValueError, LookupError, TypeError):
        version = _version_of(raw)
    if version > FORMAT_VERSION:
        raise _newer(key)
    raise UnreadableError(f"{key} in the state is damaged")


def _newer(key: str) -> UnreadableError:
    return UnreadableError(f"{key} in the state was written by a newer skyiac", is_newer=True)


def _is_of_unknown_kind(raw: bytes | None) -> bool:
    """A release may add a kind of entry and keep the format's version."""
    known = {model.model_fields["kind"].default for model in get_args(get_args(Entry)[0])}
    try:
        kind = json.loads(raw or b"")["kind"]
    except (ValueError, LookupError, TypeError):
        return False
    return isinstance(kind, str) and kind.isidentifier() and kind not in known


def _version_of(raw: bytes) -> int:
    try:
        return int(json.loads(raw)["format_version"])
    except (ValueError, LookupError, TypeError):
        return FORMAT_VERSION


@cache
def _entries() -> TypeAdapter[Entry]:
    return TypeAdapter(Entry)


class Ledger:
    def __init__(self, store: Store, prefix: str, stack: str, before_first_read: Callable[[], object]) -> None:
        self._store, self._prefix, self._stack, self._before_first_read = store, prefix, stack, before_first_read
        self._skipping_key = f"{prefix}-skipped.json"
        self._skips_through = 0
        """Entries up to this number are passed over if they cannot be read. `destroy` has ended what they recorded."""
        self._history = History()
        self._length = 0
        self._listed = False
        self._reading = threading.RLock()

    def read(self) -> History:
        """The same object each time, brought up to date."""
        with self._reading:
            listed = {} if self._listed else self._list()
            # The last number is known first, so that an entry that is missing from the middle is noticed.
            last = max(listed, default=0)
            while (raw := self._next(listed)) is not None or self._length < last:
                try:
                    parse_stored(self._add, raw, self._next_key())
                except UnreadableError as error:
                    if not self._may_skip(self._length + 1):
                        cause = _newer(self._next_key()) if _is_of_unknown_kind(raw) else error
                        raise cause.of_stack(self._stack) from None
                    if raw is None:  # a gap of any width is one step
                        self._length = min(number for number in listed if number > self._length) - 1
                        continue
                self._length += 1
            self._listed = True
            return self._history

    def skip_unreadable(self) -> None:
        """Makes this reader pass over every entry so far that it cannot read."""
        self._skips_through = max(self._list(), default=0)

    def record_skipping(self) -> None:
        """Makes every reader pass over them too. The entries themselves stay as they are."""
        if self._skips_through:
            note = {"format_version": FORMAT_VERSION, "through": self._skips_through}
            self._store.write(self._skipping_key, json.dumps(note).encode())

    def _may_skip(self, number: int) -> bool:
        if number > self._skips_through:
            with suppress(ValueError, LookupError, TypeError):
                self._skips_through = int(json.loads(self._store.read(self._skipping_key) or b"")["through"])
        return number <= self._skips_through

    def snapshot(self) -> History:
        """A copy that later entries leave alone."""
        with self._reading:
            return self.read().copy()

    def append(self, entry: Entry) -> None:
        self.append_from(lambda _: entry)

    def append_from(self, make: Callable[[History], E]) -> E:
        """Appends what `make` derives from the history. If another writer gets in first, it is asked again."""
        with self._reading:
            history = self._history if self._listed else self.read()
            while True:
                entry, key = make(history), self._next_key()
                raw = entry.model_dump_json().encode()
                # A request whose answer was lost is repeated, and then finds its own entry in the way.
                if self._store.create(key, raw) or self._store.read(key) == raw:
                    parse_stored(self._add, raw, key)
                    self._length += 1
                    return entry
                history = self.read()

    def _list(self) -> dict[int, bytes]:
        self._before_first_read()
        found = self._store.read_all(self._prefix)
        return {int(name[:8]): raw for name, raw in found.items() if re.fullmatch(r"[0-9]{8}\.json", name)}

    def _next(self, listed: dict[int, bytes]) -> bytes | None:
        number = self._length + 1
        return listed[number] if number in listed else self._store.read(self._next_key())

    def _add(self, raw: bytes) -> Entry:
        entry = _entries().validate_json(raw)
        self._history.add(entry)
        return entry

    def _next_key(self) -> str:
        return f"{self._prefix}/{self._length + 1:08}.json"
