"""Who keeps each kind of bucket and volume. A task on one target may well use another's bucket."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from skyiac.graph import Resource
from skyiac.storage.model import Mount, Remote, StorageSpec, StorageStatus

if TYPE_CHECKING:
    from skyiac.spec.load import LoadedTask
    from skyiac.targets.api.target import PinnedPlacement, Placement

Sight = Literal["there", "missing", "empty", "denied"]
"""`empty` is a bucket that has nothing at the path."""
MOST_COUNTED = 5000


@dataclass(frozen=True)
class Purpose:
    """What a bucket or a volume is made for."""

    owner: str
    task: LoadedTask
    placement: Placement
    remote: Remote | None
    offline: bool


class StorageDriver(Protocol):
    def compile(self, data: StorageSpec, purpose: Purpose) -> list[Resource]:
        """The first holds the data, and the rest go with it."""

    def holding(self, resource: Resource) -> StorageStatus:
        """Of the first. It asks nobody."""

    def grown(self, resource: Resource, gigabytes: int) -> Resource: ...

    def exists(self, resource: Resource) -> bool: ...

    def bytes_in(self, resource: Resource) -> tuple[int, bool] | None:
        """Of a bucket, and whether that is all of them."""


class BucketDriver(StorageDriver, Protocol):
    def look(self, remote: Remote, keys: Mapping[str, str] | None) -> Sight:
        """With these keys, with the user's own login if they are empty, and as a stranger for None."""

    def granted(self, data: StorageSpec, bucket: Resource) -> list[Resource]:
        """What gives `data.user` access."""


class ArtifactStoreDriver(StorageDriver, Protocol):
    """What a target keeps in place of a bucket."""

    def opened(self, mount: Mount, name: str, pin: PinnedPlacement | None) -> AbstractContextManager[Path]:
        """A file or folder in it, or a copy, on this machine. `pin` is that of the task which wrote it."""


_FOR_BUCKETS = {"s3": "aws.buckets:S3", "gcs": "gcp.buckets:Gcs"}
_FOR_THE_REST = {
    "local": "local.storage:Folders",
    "kubernetes": "kubernetes.claims:Claims",
    "slurm": "slurm.folders:Folders",
    "aws": "aws.volumes:Ebs",
    "gcp": "gcp.volumes:Disks",
}


def driver_for(store: str) -> StorageDriver:
    """Every other store speaks S3's protocol."""
    module, _, name = (_FOR_THE_REST.get(store) or _FOR_BUCKETS.get(store, _FOR_BUCKETS["s3"])).partition(":")
    storage_driver: StorageDriver = getattr(import_module(f"skyiac.targets.{module}"), name)()
    return storage_driver


def bucket_driver_for(store: str) -> BucketDriver:
    return driver_for(store)  # type: ignore[return-value]


def artifact_driver_for(store: str) -> ArtifactStoreDriver:
    return driver_for(store)  # type: ignore[return-value]


def store_of(group: str) -> str:
    return group.partition(":")[2].partition("/")[0]


def core_of(group: str, resources: Sequence[Resource]) -> Resource | None:
    """The resource that holds the data. What goes with it has a longer name."""
    kind, _, rest = group.partition(":")
    return next((one for one in resources if one.name == f"{kind}/{rest.partition('/')[2]}"), None)


def storage_status_of(group: str, resources: Sequence[Resource]) -> StorageStatus | None:
    if (core := core_of(group, resources)) is None:
        return None
    facts = {"kind": group.partition(":")[0], "store": store_of(group), "persistent": core.protect}
    return driver_for(store_of(group)).holding(core).model_copy(update=facts)
