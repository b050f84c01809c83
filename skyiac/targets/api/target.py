"""What every target provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

from skyiac.errors import Diagnostic, SkyiacError
from skyiac.graph import Deployed, Key, Resource
from skyiac.record import Record, stored_as
from skyiac.storage.model import Mount, StorageStatus

if TYPE_CHECKING:
    from skyiac.agent.node.paths import NodeState
    from skyiac.spec.load import Loaded, LoadedTask
    from skyiac.spec.mounts import DeclaredVolume
    from skyiac.spec.queues import Queue
    from skyiac.spec.resources import Request
    from skyiac.spec.tree import Findings
    from skyiac.targets.api.identity import ControllerIdentity, IdentityRequest
    from skyiac.targets.api.nodes import Difference, Node, Observation
    from skyiac.transport import Transport


_MACHINE = ("infra", "region", "zone", "instance_type", "accelerators", "spot")


class Placement(Record):
    infra: str
    region: str | None = None
    zone: str | None = None
    instance_type: str | None = None
    accelerators: dict[str, int | float] | None = None
    spot: bool = False
    node_hourly_usd: float | None = None
    """Without disks. None is unknown, never free."""
    disk_hourly_usd: float = 0
    """For each node, running or stopped."""
    is_estimate: bool = False
    cpus: float | None = None
    memory_gb: float | None = None
    hosts: int = 1
    """The nodes that make up one machine, as in a TPU pod slice. They share its price."""

    @property
    def where(self) -> str:
        return "/".join(filter(None, (self.infra, self.region, self.zone)))

    @property
    def hourly_usd(self) -> float | None:
        """Of a running node with its disk."""
        return None if self.node_hourly_usd is None else self.node_hourly_usd + self.disk_hourly_usd

    def is_same_machine(self, other: Placement) -> bool:
        return all(getattr(self, key) == getattr(other, key) for key in _MACHINE)

    def is_near(self, other: Placement) -> bool:
        """Whether both are in one region of one target, where private addresses lead from one to the other."""
        return (self.infra, self.region) == (other.infra, other.region)

    @property
    def gpus(self) -> dict[str, int | float]:
        """The accelerators that jobs take turns on. A TPU is not shared out."""
        return {name: count for name, count in (self.accelerators or {}).items() if not name.startswith("tpu")}


class OpenPorts(Record):
    infra: str
    ports: tuple[str, ...]
    sources: tuple[str, ...]
    is_public: bool
    """Anyone on the internet can connect."""


def port_numbers(ports: Sequence[str]) -> list[int]:
    """Each port, of a task's single ports and ranges."""
    ends = (one.partition("-") for one in ports)
    return [number for first, _, last in ends for number in range(int(first), int(last or first) + 1)]


class PinnedPlacement(Record):
    """A placement with its compiled graph. It is stored, and reused while `request` stays the same."""

    request: str
    """A digest of what the task asks of its infrastructure."""
    alternative: int
    """Which of the task's requests it meets."""
    placement: Placement
    resources: tuple[Resource, ...]
    timeouts: Annotated[dict[str, int], stored_as("patience")] = {}
    """The seconds that nodes may spend in each stage of a `Wait`. A stage that is left out has no limit."""
    is_queued: bool = False
    """Its nodes may have to wait for admission."""
    notes: dict[str, str] = {}
    """What a reviewer should know of the placement, by a label of one word."""
    open_ports: tuple[OpenPorts, ...] = ()
    instance_request: Annotated[dict[str, Any], stored_as("blueprint")] = {}
    """All that a market needs to compile it, so that failover reads no task file. It has the `owner`."""
    found: dict[str, Any] = {}
    """What the market looked up. It stays while the nodes do, so that a newer image replaces none."""
    fallbacks: tuple[PinnedPlacement, ...] = ()
    """In order. They have no resources until their turn comes."""
    passed_over: tuple[str, ...] = ()
    """Why each of the other candidates is out."""
    prices: str | None = None
    """Where its price comes from, and of what date."""
    most_minutes: int | None = None
    """After which the cloud itself deletes the nodes."""
    missing_login: str | None = None
    """How to get the credentials without which it can only be shown."""
    mounts: tuple[Mount, ...] = ()
    private_ports: tuple[str, ...] = ()
    """Those of the task's ports that the target keeps from the outside."""


class Shared(Record):
    """Resources that belong to the stack and to none of its tasks, in the order in which they are made."""

    name: str
    summary: str
    resources: tuple[Resource, ...]
    goes_with: str | None = None
    """A task, for what exists only while that has nodes."""


@dataclass(frozen=True)
class Offer:
    placement: Placement
    looked_up: Mapping[str, Any] = field(default_factory=dict)
    """Whatever `compile` needs that had to be found out, so that it can stay pure."""
    timeouts: dict[str, int] = field(default_factory=dict)
    is_queued: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    instance_request: dict[str, Any] = field(default_factory=dict)
    open_ports: tuple[OpenPorts, ...] = ()
    prices: str | None = None
    is_reserved: bool = False
    """It is paid for already, so it comes first."""
    missing_login: str | None = None
    refused_login: str | None = None
    caveat: str | None = None
    """Why it may well not work as it is asked for. It is then no fallback."""
    most_minutes: int | None = None
    mounts: tuple[Mount, ...] = ()
    private_ports: tuple[str, ...] = ()


@dataclass(frozen=True)
class CapacityFailure:
    """A no, where another place or a later try may get a yes."""

    scope: Literal["zone", "region", "cloud"]
    """How far it holds."""
    reason: str


@dataclass(frozen=True)
class Exposure:
    """What a policy asks of a pin, beside its placement."""

    images: Sequence[str] = ()
    """But for skyiac's default ones."""
    labels: Sequence[str] = ()
    """The keys that have a value."""
    public_ports: Sequence[str] = ()


class UnavailableError(SkyiacError):
    """This place lacks something that the task needs, such as its network or its image."""


@dataclass(frozen=True)
class PlacementQuery:
    """One of a task's alternatives, put to one target."""

    task: LoadedTask
    request: Request
    owner: str
    """The stack's owner tag, from which the names of its resources derive."""
    planned: Sequence[Resource] = ()
    """What the stack's earlier tasks have been given."""
    declared_queues: Mapping[str, Queue] = field(default_factory=dict)
    """Those that the stack itself makes."""
    offline: bool = False
    """Nothing beyond this machine may be asked."""
    standing: Placement | None = None
    """Where the task has nodes now. If that still fits, it is offered."""
    down: bool = False
    """The nodes are to go when the job ends."""
    objection: Callable[[Placement], str | None] = lambda _: None
    """Why a policy rules a placement out."""
    in_use: PinnedPlacement | None = None
    """What the task's nodes were made from, if it has any, even with --upgrade."""
    held: Mapping[str, StorageStatus] = field(default_factory=dict)
    """The buckets and volumes that the stack has, or that its earlier tasks are to get."""
    declared_volumes: Mapping[str, DeclaredVolume] = field(default_factory=dict)
    staying: PinnedPlacement | None = None
    """`in_use`, unless the nodes are to be made anew or --upgrade is given. They keep the defaults that they have."""
    peers: Sequence[str] = ()
    """For a task with ports: the stack's other tasks, which must be able to reach them."""
    near: Placement | None = None
    """Where the rest of its job group is. Private addresses reach no further than that region."""

    def says(self, message: str, resource_field: str) -> Diagnostic:
        """A diagnostic about one of the request's fields, wherever that is written."""
        return self.task.source.says(
            message, "resources", *self.request.own_paths.get(resource_field, [resource_field])
        )


class DeferredJobs(Protocol):
    """Leaves work where nodes that have not started will find it."""

    limit: int
    """Bytes, of the agent and the parcel together."""

    def host_names(self, nodes: Sequence[Node]) -> list[str]:
        """By which they will find each other. An empty name stands for the node itself."""

    def leave(self, nodes: Sequence[Node], agent: bytes, parcel: bytes) -> None: ...

    def take_back(self, nodes: Sequence[Node]) -> None: ...


class Power(Protocol):
    """Stops and starts nodes, and keeps their disks."""

    def stop(self, nodes: Sequence[Node]) -> None:
        """Stopping a node that is already stopped succeeds."""

    def start(self, nodes: Sequence[Node]) -> None: ...

    def why_no_stop(self, pin: PinnedPlacement) -> str | None:
        """Why this placement's nodes cannot be stopped. `pin` may be a fallback that has not been compiled yet."""


class ElasticCapacity(Protocol):
    """Rents machines in many places, any of which may have none left. Its offers can be fallbacks."""

    filled_in: Mapping[str, Sequence[str]]
    """By resource type: inputs that the cloud sets by itself, for which the provider would replace the resource."""

    def resolve(self, pin: PinnedPlacement, known: Mapping[str, Any], *, offline: bool) -> PinnedPlacement:
        """Compiles the pin's instance request. It looks up only what is not `known` from an earlier pin."""


class Orphans(Protocol):
    """Finds and deletes resources that carry a stack's owner tag and that its state does not hold."""

    def find_orphans(self, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
        """The orphans that bill, which a plan must show. `known` says where to look, and `keep` is left out."""

    def delete_orphans(self, orphans: Sequence[Resource]) -> None:
        """Deletes what `find_orphans` returned."""

    def collect_garbage(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        """After an apply, deletes the other orphans and returns their names. `known` says where to look."""


class ControllerIdentities(Protocol):
    """Gives a stack's controller an identity of its own."""

    def reach_of(self, pin: PinnedPlacement) -> str:
        """Names the scope of a controller with this placement. It can manage the tasks that have the same scope."""

    def plan_identity(self, request: IdentityRequest) -> ControllerIdentity | None:
        """The changes to the stack that the identity needs, if any. Raises SkyiacError if it cannot have one."""

    def host_controller(self, own: PinnedPlacement) -> dict[str, str]:
        """On the controller's node, returns the environment variables with which it acts as that identity."""


class Inventory(Protocol):
    """Answers the commands `check` and `gpus`."""

    def check_access(self, query: PlacementQuery) -> list[Checked]:
        """Whether the target is usable with this config."""

    def gpu_availability(self, query: PlacementQuery) -> list[GpuAvailability]: ...


class Target(ABC):
    """A place where tasks run. A subclass must write the six abstract methods, and everything else has a default."""

    name: str
    type_prefixes: tuple[str, ...]
    """The prefixes of the Pulumi types that the target compiles to."""
    node_types: tuple[str, ...]
    """The Pulumi types that stand for nodes."""

    runs_on_this_machine = False
    """Such a target is never chosen unattended, and can be observed without a network."""
    bills = False
    """The target rents machines, which cost money from the moment that they are created."""
    has_default_timer = True
    """Idle nodes bill or keep others waiting, so a task with no `autostop` gets the default one."""
    controls_ports = False
    """skyiac decides who reaches a node's ports from outside. Otherwise the hosts' own firewalls do."""
    nodes_go_together = False
    """To replace one of a task's nodes, all of them are replaced."""
    deletes_before_replacing = False
    """A replaced resource is deleted in an apply of its own, since the new one may need its quota."""
    needs_bootstrap = False
    """A new node may not answer at all until `bootstrap` has succeeded on it."""

    power: Power | None = None
    deferred_jobs: DeferredJobs | None = None
    capacity: ElasticCapacity | None = None
    orphans: Orphans | None = None
    identity: ControllerIdentities | None = None
    inventory: Inventory | None = None

    @property
    def has_fallbacks(self) -> bool:
        """Whether a task that gets no nodes in one place can move to another."""
        return self.capacity is not None

    @abstractmethod
    def validate(self, query: PlacementQuery) -> Findings:
        """Returns errors for the fields that the target cannot honour, and warnings for those that are only hints."""

    @abstractmethod
    def offers(self, query: PlacementQuery, findings: Findings) -> list[Offer]:
        """Returns the placements that fit, best first. If none does, the reason goes into `findings`."""

    @abstractmethod
    def compile(self, query: PlacementQuery, offer: Offer) -> list[Resource]:
        """Must be pure: no network, clock or randomness. With elastic capacity, `resolve` compiles instead."""

    @abstractmethod
    def diff(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        """Returns whether a change is a replacement, and what differs. For a replacement, that is what forces it."""

    @abstractmethod
    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        """Must change nothing. Offline, whatever needs a network to find out is taken to be as it was created."""

    @abstractmethod
    def connect(self, node: Node) -> Transport:
        """Returns the means to start a command on the node."""

    def is_configured(self, query: PlacementQuery) -> bool:
        """Whether the user has set the target up, so that it counts for a task that names no `infra`."""
        return False

    def also_depends_on(self, query: PlacementQuery) -> object:
        """The values, beyond `resources` and the merged config, whose change makes a stored graph out of date."""
        return None

    def refusal(self, error_text: str) -> CapacityFailure | None:
        """Classifies the error of a node that could not be created. None means that a retry would fail too."""
        return None

    def shared(
        self, stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
    ) -> list[Shared]:
        """The resources that the stack declares for this target beside its tasks, or that `resources` need."""
        return []

    def exposure(self, pin: PinnedPlacement) -> Exposure:
        """Makes no network call. `pin` may be a fallback that has not been compiled yet."""
        return Exposure()

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        """Before the resources are created, puts in place the secrets that they need and that no state may hold."""
        return

    def clear(self, resources: Sequence[Resource]) -> bool:
        """Removes whatever would keep the resources from being created again, and returns whether there was any."""
        return False

    def bootstrap(
        self, nodes: Sequence[Node], variables: Mapping[str, str], say: Callable[[str], object], blank: Collection[str]
    ) -> None:
        """Makes nodes that are up ready to run the agent. It must be safe to repeat.

        `blank` names the disks that have never been used. No other disk may be formatted.
        """
        return

    def load_credentials(self, owner: str, stored: Sequence[Deployed], reveal: Callable[[Key, str], str]) -> None:
        """Gets what `connect` needs from the stack's state. `reveal` decrypts a secret output of a stored resource."""
        return

    def collect(self, node: Node) -> NodeState | None:
        """The job records and logs that a node saved when it stopped or was deleted."""
        return None


class Checked(Record):
    infra: str
    region: str | None = None
    subject: str
    ok: bool
    """False only for what keeps tasks from running."""
    detail: str


class GpuAvailability(Record):
    infra: str
    region: str | None = None
    accelerator: str
    total: int
    free: int | None
    """None is unknown."""
    most_on_a_node: int
