"""What a cloud is told of a stack, to plan an identity for its controller."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from skyiac.graph import Resource
from skyiac.record import Record
from skyiac.targets.api.target import PinnedPlacement, Shared


class StatePart(Record):
    """What a stack has of a shared state."""

    store: str = ""
    """The scheme of its URL. It is empty where no cloud's identity opens it."""
    bucket: str = ""
    read: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    """Patterns of keys."""
    bucket_key: str | None = None
    """What the bucket is asked to encrypt objects with."""
    seal_url: str | None = None
    """The key in a key service that opens the stack's secrets."""


@dataclass(frozen=True, kw_only=True)
class IdentityRequest:
    owner: str
    pins: Mapping[str, PinnedPlacement]
    """By task, the controller too."""
    held: Sequence[PinnedPlacement]
    """Those that must stay as they are."""
    standing: Mapping[str, Sequence[Resource]]
    """What tasks have now, and may still have after this `up`."""
    at_work: Sequence[Resource]
    """Those of them under a job that has not ended."""
    data: Sequence[Resource]
    """The stack's buckets and volumes."""
    state: StatePart
    offline: bool


@dataclass(frozen=True)
class ControllerIdentity:
    pins: Mapping[str, PinnedPlacement]
    """By task, those that change."""
    shared: Sequence[Shared] = ()
