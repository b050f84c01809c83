"""What every target provides."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from skyiac.errors import Diagnostic, SkyiacError
from skyiac.graph import Deployed, Resource
from skyiac.record import Record
from skyiac.storage.model import Holding, Mount

if TYPE_CHECKING:
    from skyiac.agent.layout import NodeState
    from skyiac.infra.delegation import Charge, Delegation
    from skyiac.infra.inventory import Checked, Stock
    from skyiac.infra.nodes import Difference, Node, Observation
    from skyiac.spec.load import Loaded, LoadedTask
    from skyiac.spec.mounts import DeclaredVolume
    from skyiac.spec.queues import Queue
    from skyiac.spec.resources import Request
    from skyiac.spec.tree import Findings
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


class Pin(Record):
    """A placement with its compiled graph. It is stored, and reused while `request` stays the same."""

    request: str
    """A digest of what the task asks of its infrastructure."""
    alternative: int
    """Which of the task's requests it meets."""
    placement: Placement
    resources: tuple[Resource, ...]
    patience: dict[str, int] = {}
    """The seconds that nodes may spend in each stage of a `Wait`. A stage that is left out has no limit."""
    is_queued: bool = False
    """Its nodes may have to wait for admission."""
    notes: dict[str, str] = {}
    """What a reviewer should know of the placement, by a label of one word."""
    open_ports: tuple[OpenPorts, ...] = ()
    blueprint: dict[str, Any] = {}
    """All that a market needs to compile it, so that failover reads no task file. It has the `owner`."""
    found: dict[str, Any] = {}
    """What the market looked up. It stays while the nodes do, so that a newer image replaces none."""
    fallbacks: tuple[Pin, ...] = ()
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
    patience: dict[str, int] = field(default_factory=dict)
    is_queued: bool = False
    notes: dict[str, str] = field(default_factory=dict)
    blueprint: dict[str, Any] = field(default_factory=dict)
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
class Refusal:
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
class Question:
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
    in_use: Pin | None = None
    """What the task's nodes were made from, if it has any, even with --upgrade."""
    held: Mapping[str, Holding] = field(default_factory=dict)
    """The buckets and volumes that the stack has, or that its earlier tasks are to get."""
    declared_volumes: Mapping[str, DeclaredVolume] = field(default_factory=dict)
    staying: Pin | None = None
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


class Parcels(Protocol):
    """Leaves work where nodes that have not started will find it."""

    limit: int
    """Bytes, of the agent and the parcel together."""

    def host_names(self, nodes: Sequence[Node]) -> list[str]:
        """By which they will find each other. An empty name stands for the node itself."""

    def leave(self, nodes: Sequence[Node], agent: bytes, parcel: bytes) -> None: ...

    def take_back(self, nodes: Sequence[Node]) -> None: ...


class Market(Protocol):
    """Rents machines out, in many places, and may have none left."""

    filled_in: Mapping[str, Sequence[str]]
    """By type: inputs that the cloud sets by itself, and for whose sake the provider would replace the resource."""

    def settle(self, pin: Pin, known: Mapping[str, Any], *, offline: bool) -> Pin:
        """Looks up what is not `known` from an earlier pin, and compiles the blueprint."""

    def why_no_stop(self, pin: Pin) -> str | None:
        """Why the pin's machines cannot be stopped with their disks. `pin` may be a fallback that is not compiled."""

    def delegate(self, charge: Charge) -> Delegation:
        """Plans the identity of a controller that is here and has none of the user's, or raises why it cannot."""

    def strays(self, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
        """What has the stack's owner tag and is not in `keep`. `known` says where to look."""

    def remove(self, strays: Sequence[Resource]) -> None: ...


class Target(Protocol):
    name: str
    type_prefixes: tuple[str, ...]
    """Of the Pulumi types that it compiles to."""
    node_types: tuple[str, ...]
    runs_on_this_machine: bool
    """Such a target is never chosen unattended, and costs nothing to observe."""
    can_stop: bool
    """Whether any of its nodes can. `registry.can_stop` answers for the nodes of one pin."""
    has_default_timer: bool
    """Whether idle nodes bill or keep others waiting, so that a task with no `autostop` gets one."""
    controls_ports: bool
    """Whether skyiac decides who reaches a node's ports from outside. If not, the hosts' own firewalls do."""
    nodes_go_together: bool
    """To make one node anew, all of the task's are."""
    parcels: Parcels | None
    market: Market | None
    """With one, whatever is replaced is deleted in a pass of its own, as the new may need the old one's quota."""

    def is_at_hand(self, question: Question) -> bool:
        """Whether it counts for a task that names no infra."""

    def also_depends_on(self, question: Question) -> object:
        """What, beyond `resources` and the merged config, makes a stored graph out of date."""

    def check(self, question: Question) -> Findings:
        """Errors for fields that it cannot honour, and warnings for those that are only hints here."""

    def offers(self, question: Question, findings: Findings) -> list[Offer]:
        """What fits, best first. Why nothing does goes into `findings`."""

    def compile(self, question: Question, offer: Offer) -> list[Resource]:
        """Pure: no network, clock or randomness. A market's offers are compiled when they are settled."""

    def refusal(self, complaint: str) -> Refusal | None:
        """Of a node that could not be made. None for an error that another place or time would give too."""

    def shared(
        self, stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
    ) -> list[Shared]:
        """What the stack declares for this target beside its tasks, or needs for `resources`."""

    def reach_of(self, pin: Pin) -> str:
        """In words, how far a controller's identity goes that has this pin. Tasks in its reach have the same."""

    def host_controller(self, own: Pin) -> dict[str, str]:
        """On a controller's node: the variables with which it acts as its own identity."""

    def exposure(self, pin: Pin) -> Exposure:
        """It asks nobody, and takes a fallback too."""

    def compare(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        """Whether a change means a replacement, and what differs; if it does, what forces that."""

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        """Offline, whatever would take a network to find out is taken to be as it was made."""

    def furnish(
        self, nodes: Sequence[Node], variables: Mapping[str, str], say: Callable[[str], object], blank: Collection[str]
    ) -> None:
        """Waits until nodes that are up can run the agent, and makes them so. It may be repeated.

        `blank` names the disks that have never been used. No other is ever formatted.
        """

    def connect(self, node: Node) -> Transport: ...

    def collect(self, node: Node) -> NodeState | None:
        """The job records and logs that a node left when it stopped or went."""

    def stop(self, nodes: Sequence[Node]) -> None:
        """Keeps their disks. Stopping a stopped node succeeds."""

    def start(self, nodes: Sequence[Node]) -> None: ...

    def clear(self, resources: Sequence[Resource]) -> bool:
        """Removes whatever would keep these from being made anew, waits for it, and says if there was anything."""

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        """Before these are made: puts in place what they need and no state may hold, from a task's envs and secrets."""

    def sweep(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        """Deletes what has this owner but is not in `keep`, and names it. `known` says where to look."""

    def examine(self, question: Question) -> list[Checked]:
        """For `check`: whether the target is usable with this config."""

    def stock(self, question: Question) -> list[Stock]:
        """For `gpus`."""
