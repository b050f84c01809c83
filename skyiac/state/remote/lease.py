"""A lock in an object store: an object that its holder keeps rewriting, provided that nobody else has written it."""

import os
from contextlib import suppress

from pydantic import ValidationError

from skyiac.record import Record
from skyiac.state.errors import StateError
from skyiac.state.remote import heartbeat
from skyiac.state.remote.objects import ABSENT, ObjectClient, StoredObject
from skyiac.state.remote.process import Process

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
        is_alive = stored.age < heartbeat.EXPIRY_SECONDS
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
