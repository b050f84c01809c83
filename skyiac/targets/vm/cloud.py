"""What a cloud provides. The rest of its target is the same for all."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, TYPE_CHECKING, Any, Literal, Protocol

from skyiac.errors import SkyiacError

if TYPE_CHECKING:
    from skyiac.catalog.offering import Offering
    from skyiac.graph import Resource
    from skyiac.spec.tree import Findings
    from skyiac.targets.api.identity import ControllerIdentity, IdentityRequest
    from skyiac.targets.api.placement import CapacityFailure, Placement, PlacementQuery
    from skyiac.targets.api.target import ElasticCapacity
    from skyiac.targets.vm.finder import LookupCache
    from skyiac.targets.vm.order import InstanceRequest

State = Literal["pending", "up", "stopping", "stopped", "gone"]
Access = Mapping[str, Any]
"""The inputs of a task's Access resource: the account and the place, and how to log in."""


class LoginError(SkyiacError):
    """The credentials are missing, or are not accepted."""

    def __init__(self, message: str, *, is_missing: bool = False) -> None:
        super().__init__(message)
        self.is_missing = is_missing


@dataclass(frozen=True)
class Instance:
    """A machine that the cloud still lists."""

    type: str
    id: str | None
    """None where the cloud tells machines apart by name alone."""
    name: str
    state: State
    addresses: Sequence[tuple[str, str]]
    """For each of its hosts: the private and the public one."""
    since: float | None = None
    was_preempted: bool = False
    is_still_listed: bool = False
    """It has gone, but keeps its name until it is deleted."""


@dataclass(frozen=True)
class Disk:
    kind: str
    gigabytes: int
    monthly_usd: float


@dataclass(frozen=True)
class FoundDisk:
    id: str
    zone: str
    zone_id: str | None = None


@dataclass(frozen=True)
class Reservation:
    id: str
    instance_type: str
    zone: str
    free: int
    is_block: bool = False


@dataclass(frozen=True)
class LiveAvailability:
    """What the catalog cannot know."""

    regions: frozenset[str] | None = None
    """Those that the account may use. None is all."""
    zone_ids: Mapping[str, str] = field(default_factory=dict)
    spot_prices: Mapping[tuple[str, str], float] = field(default_factory=dict)
    """By machine type and zone."""
    reservations: Sequence[Reservation] = ()


@dataclass(frozen=True)
class Compiled:
    resources: list[Resource]
    """Each after those that it needs."""
    notes: dict[str, str]
    most_minutes: int | None = None


class Cloud(Protocol):
    name: str
    node_types: tuple[str, ...]
    store: str
    """Of its buckets."""
    tags_key: str
    default_types: tuple[str, ...]
    """Patterns of the machine types that a task gets when it names none and has no accelerator."""
    filled_in: Mapping[str, Sequence[str]]
    smallest_volume_gb: int
    lookups: object
    """The module of functions that `compile` calls through its `LookupCache`."""

    def missing_login(self) -> str | None:
        """How to set credentials up, unless there is a sign of some. It asks nobody."""

    def log_in(self, settings: Mapping[str, Any]) -> str:
        """Says who the user is, or raises a `LoginError`."""

    def check(self, query: PlacementQuery, findings: Findings) -> None: ...

    def region_of(self, zone: str) -> str | None:
        """For a zone's name that the catalog does not use, as it differs between accounts."""

    def usual_cpus(self, machine: Offering) -> int | None:
        """For a GPU that can go with many hosts: the vCPUs that it gets unless the task says."""

    def caveat(self, query: PlacementQuery, machine: Offering, *, is_reserved: bool) -> str | None:
        """Why the cloud may not give the machine as it is asked for, or the job not work on it."""

    def hosts(self, machine: Offering) -> int: ...

    def disk(self, instance_type: str, gigabytes: int, tier: str) -> Disk: ...

    def find_disk(self, name: str, regions: Collection[str], settings: Mapping[str, Any]) -> list[FoundDisk]: ...

    def today(self, query: PlacementQuery, machines: Sequence[Offering]) -> LiveAvailability: ...

    def compile(self, order: InstanceRequest, placement: Placement, find: LookupCache) -> Compiled:
        """Pure, but for what it asks through `find`."""

    def why_no_stop(self, placement: Placement, settings: Mapping[str, Any]) -> str | None:
        """Why such machines cannot be stopped with their disks. `settings` is the cloud's section of the config."""

    def refusal(self, error_text: str) -> CapacityFailure | None: ...

    def plan_identity(self, request: IdentityRequest, capacity: ElasticCapacity) -> ControllerIdentity:
        """See `ControllerIdentities.plan_identity`."""

    def remove_shared(self, resources: Sequence[Resource]) -> list[str]:
        """Deletes and names those of these that exist, and are the stack's and no task's."""

    def instances(self, access: Access) -> list[Instance]:
        """All of the task's that are in its place."""

    def id_of(self, outputs: Mapping[str, Any], resource_id: str) -> str | None: ...

    def name_of(self, node: Resource) -> str: ...

    def power(self, access: Access, instances: Sequence[Instance], action: Literal["start", "stop", "delete"]) -> None:
        """Returns when that is done."""

    def exists(self, access: Access, resource: Resource) -> bool:
        """For all but nodes. What goes along with another resource, or is harmless to make twice, never does."""

    def delete(self, access: Access, resource: Resource) -> None: ...

    def objects(self, access: Access, prefix: str) -> list[str]:
        """The names in the task's bucket. There are none if it has gone."""

    def download(self, access: Access, name: str, file: IO[bytes]) -> None: ...
