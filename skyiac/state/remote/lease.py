"""A lock in an object store: an object that its holder keeps rewriting, each time on condition that nobody else has."""

import os
from contextlib import suppress

from pydantic import ValidationError

from skyiac.record import Record
from skyiac.state.errors import StateError
from skyiac.state.remote import heartbeat
from skyiac.state.remote.objects import ABSENT, Found, Objects
from skyiac.state.remote.process import Process

# Not every store can delete on a condition, so a free lock is an empty object.
_FREE = b""


class _Claim(Record):
    holder: str
    beat: int
    """S3's versions are digests of the content, so that must change."""
    process: Process | None
    note: str


def live_note(found: Found | None) -> bytes | None:
    """The holder's note, unless the lock is free or its holder is dead."""
    if found is None or found.data == _FREE:
        return None
    claim = _claim_in(found)
    is_alive = claim.process.is_alive() if claim and claim.process else None
    if is_alive is None:
        is_alive = found.age < heartbeat.EXPIRY_SECONDS
    return (claim.note.encode() if claim else b"") if is_alive else None


def _claim_in(found: Found) -> _Claim | None:
    try:
        return _Claim.model_validate_json(found.data)
    except ValidationError:
        return None


class Lease:
    def __init__(self, objects: Objects, key: str, note: bytes) -> None:
        self._objects, self._key, self._version = objects, key, ABSENT
        self._claim = _Claim(holder=os.urandom(8).hex(), beat=0, process=Process.this(), note=note.decode())

    def take(self) -> bool:
        found = self._objects.get(self._key)
        if live_note(found) is not None:
            return False
        self._version = found.version if found else ABSENT
        return self.renew()

    def renew(self) -> bool:
        self._claim = self._claim.model_copy(update={"beat": self._claim.beat + 1})
        return self._put(self._claim.model_dump_json().encode())

    def release(self) -> None:
        with suppress(StateError):  # it expires by itself
            self._put(_FREE)

    def _put(self, data: bytes) -> bool:
        while (version := self._objects.put(self._key, data, only_over=self._version)) is None:
            # What is in the way may be a write of this holder's, whose answer was lost.
            found = self._objects.get(self._key)
            if not (found and (claim := _claim_in(found)) and claim.holder == self._claim.holder):
                return False
            if found.version == self._version:
                raise StateError(f"The store refused a conditional write to {self._key} that it should have taken.")
            self._version = found.version
        self._version = version
        return True
