"""A state in an object store."""

import base64
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from skyiac import folders
from skyiac.names import digest
from skyiac.state.address import Address
from skyiac.state.errors import LockLostError
from skyiac.state.remote.heartbeat import Heartbeat
from skyiac.state.remote.lease import Lease, live_note
from skyiac.state.remote.objects import ABSENT, AT_ONCE, Objects
from skyiac.state.remote.packed import PackedFolders
from skyiac.state.store import FileStore, log_lock_attempt


class BucketStore(PackedFolders):
    def __init__(self, address: Address, objects: Objects) -> None:
        super().__init__()
        self._address, self._prefix, self._objects = address, address.prefix, objects
        self._held: dict[str, Heartbeat] = {}

    def read(self, key: str) -> bytes | None:
        found = self._objects.get(self._prefix + key)
        return found.data if found else None

    def read_all(self, prefix: str) -> dict[str, bytes]:
        """The listing has each object's version, so only what this machine has not yet seen is fetched."""
        start, cache = f"{self._prefix}{prefix}/", FileStore(folders.cache() / "ledgers")
        cache_key, seen = digest([str(self._address), prefix])[:32], dict[str, tuple[str, bytes]]()
        with suppress(OSError, ValueError, TypeError):
            seen = {key: (at, base64.b64decode(data)) for key, at, data in json.loads(cache.read(cache_key) or "[]")}
        listed = {key: at for key, at in self._objects.versions(start, deep=False).items() if not key.endswith("/")}
        current = {key: known for key, known in seen.items() if listed.get(key) == known[0]}
        if new := [key for key in listed if key not in current]:
            with ThreadPoolExecutor(AT_ONCE) as pool:
                fetched = zip(new, pool.map(self._objects.get, new), strict=True)
                current |= {key: (found.version, found.data) for key, found in fetched if found}
            rows = [(key, at, base64.b64encode(data).decode()) for key, (at, data) in current.items()]
            with suppress(OSError):  # a cache that cannot be written costs only time
                cache.write(cache_key, json.dumps(rows).encode(), mode=0o600)
        return {key.removeprefix(start): data for key, (_, data) in current.items()}

    def write(self, key: str, data: bytes) -> None:
        self.check_locks()
        self._objects.put(self._prefix + key, data)

    def create(self, key: str, data: bytes, *, private: bool = False) -> bool:
        self.check_locks()
        return self._objects.put(self._prefix + key, data, only_over=ABSENT) is not None

    def names(self, prefix: str) -> list[str]:
        start = f"{self._prefix}{prefix}/"
        return sorted({key.removeprefix(start).rstrip("/") for key in self._objects.versions(start, deep=False)} - {""})

    def keys(self, prefix: str) -> list[str]:
        found = self._objects.versions(f"{self._prefix}{prefix}/", deep=True)
        return sorted(key.removeprefix(self._prefix) for key in found if not key.endswith("/"))

    def _delete_tree(self, key: str) -> None:
        self.check_locks()
        whole = self._prefix + key
        found = self._objects.versions(whole, deep=True)
        self._objects.remove([one for one in found if one == whole or one.startswith(f"{whole}/")])

    @contextmanager
    def try_lock(self, key: str, note: bytes) -> Iterator[bool]:
        lease = Lease(self._objects, self._prefix + key, note)
        is_free = key not in self._held and lease.take()
        log_lock_attempt(key, is_free)
        if not is_free:
            yield False
            return
        self._held[key] = Heartbeat(lease.renew)
        try:
            yield True
        finally:
            self._held.pop(key).stop()
            lease.release()

    def lock_note(self, key: str) -> bytes | None:
        return live_note(self._objects.get(self._prefix + key))

    def check_locks(self) -> None:
        if any(heartbeat.is_lost for heartbeat in self._held.copy().values()):
            raise LockLostError

    def for_engine(self) -> dict[str, str]:
        return self._objects.for_engine()
