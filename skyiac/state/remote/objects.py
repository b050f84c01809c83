"""The operations that a state needs from an object store."""

from collections.abc import Sequence
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Protocol

ABSENT = ""
"""The version of an object that does not exist."""
MAX_CONCURRENT_REQUESTS = 16


@dataclass(frozen=True)
class StoredObject:
    data: bytes
    version: str
    age: float
    """The seconds since the object was written, measured by the server's clock alone."""


class ObjectClient(Protocol):
    """Keys include the state's prefix. A failed request raises StateError, and is never reported as None."""

    def get(self, key: str) -> StoredObject | None: ...

    def put(self, key: str, data: bytes, *, if_version: str | None = None) -> str | None:
        """Returns the new version.

        With `if_version`, writes nothing and returns None unless the object has that version.
        """

    def list_versions(self, prefix: str, *, deep: bool, after: str = "") -> dict[str, str]:
        """Maps each key under the prefix to its version. Unless `deep`, a subfolder is one key that ends in a slash.

        The listing begins with the first key that sorts later than `after`.
        """

    def remove(self, keys: Sequence[str]) -> None: ...

    def for_engine(self) -> dict[str, str]:
        """See `Store.for_engine`."""


def age_of(modified: str | None, now: str | None) -> float:
    """Subtracts two HTTP dates. If one is missing the object counts as new, so that no lock is broken on a guess."""
    return (parsedate_to_datetime(now) - parsedate_to_datetime(modified)).total_seconds() if modified and now else 0
