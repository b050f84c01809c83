"""A lock in an object store: an object that its holder keeps rewriting, provided that nobody else has written it."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from skyiac.events import timed
from skyiac.record import Record
from skyiac.state.errors import StateError
from skyiac.state.remote.objects import ABSENT, ObjectClient, StoredObject


class Process(Record):
    space: str
    """The boot, PID namespace and user within which `pid` is valid.

    A host name would not do, as containers share them.
    """
    pid: int
    started: str

    @classmethod
    def this(cls) -> "Process | None":
        """Returns the current process, or None on a system without /proc."""
        try:
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            # The user id is included because other users' processes may be hidden.
            space = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
            started = _start_time(os.getpid())
        except OSError:
            return None
        return cls(space=space, pid=os.getpid(), started=started) if started else None

    def is_alive(self) -> bool | None:
        """Returns None if the process is not visible from here.

        It also returns None for the calling process, which is alive whether or not it still holds a lock.
        """
        caller = Process.this()
        if caller is None or caller.space != self.space or caller == self:
            return None
        return _start_time(self.pid) == self.started


def _start_time(pid: int) -> str | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] == b"Z" else fields[19].decode()


_log = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
"""If a lock has not been renewed for this long, other clients treat its holder as dead."""
_GIVE_UP_SECONDS = 45.0


class Heartbeat:
    def __init__(self, renew: Callable[[], bool]) -> None:
        """`renew` renews the lock, and returns whether this process still holds it."""
        self._renew, self._ended = renew, threading.Event()
        # This uses the wall clock, because the monotonic clock stands still while a laptop sleeps.
        self._renewed_at = time.time()
        self._is_lost = False
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    @property
    def is_lost(self) -> bool:
        """A holder that cannot renew its lock gives up well before other clients may take the lock over."""
        self._is_lost |= time.time() - self._renewed_at > _GIVE_UP_SECONDS
        return self._is_lost

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS) and not self.is_lost:
            requested_at = time.time()
            # A failed request is not fatal, since the next one may get through.
            with suppress(StateError), timed(_log, "Renewing the lock"):
                if self._renew():
                    self._renewed_at = requested_at
                else:
                    _log.debug("The lock no longer belongs to this process")
                    self._is_lost = True


# Not every object store has conditional deletes, so a free lock is an empty object.
_FREE = b""


class _LeaseRecord(Record):
    holder: str
    beat: int
    """Counts the renewals. An S3 version is a digest of the content, so each renewal must change the content."""
    process: Process | None
    note: str


def live_note(stored: StoredObject | None) -> bytes | None:
    """Returns the holder's note, or None if the lock is free or its holder is dead."""
    if stored is None or stored.data == _FREE:
        return None
    record = _parse_record(stored)
    is_alive = record.process.is_alive() if record and record.process else None
    if is_alive is None:
        is_alive = stored.age < EXPIRY_SECONDS
    return (record.note.encode() if record else b"") if is_alive else None


def _parse_record(stored: StoredObject) -> _LeaseRecord | None:
    try:
        return _LeaseRecord.model_validate_json(stored.data)
    except ValidationError:
        return None


class Lease:
    def __init__(self, client: ObjectClient, key: str, note: bytes) -> None:
        self._client, self._key, self._version = client, key, ABSENT
        self._record = _LeaseRecord(holder=os.urandom(8).hex(), beat=0, process=Process.this(), note=note.decode())

    def take(self) -> bool:
        stored = self._client.get(self._key)
        if live_note(stored) is not None:
            return False
        self._version = stored.version if stored else ABSENT
        return self.renew()

    def renew(self) -> bool:
        self._record = self._record.model_copy(update={"beat": self._record.beat + 1})
        return self._put(self._record.model_dump_json().encode())

    def release(self) -> None:
        # A lease that cannot be released expires by itself.
        with suppress(StateError):
            self._put(_FREE)

    def _put(self, data: bytes) -> bool:
        while (version := self._client.put(self._key, data, if_version=self._version)) is None:
            # The conflicting write may be this holder's own, if the response to it was lost.
            stored = self._client.get(self._key)
            if not (stored and (record := _parse_record(stored)) and record.holder == self._record.holder):
                return False
            if stored.version == self._version:
                raise StateError(f"The object store refused a valid conditional write to {self._key}.")
            self._version = stored.version
        self._version = version
        return True
