"""What a target reports of the resources that it has made."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal

from skyiac.agent.protocol.wire import Channel
from skyiac.graph import Deployed, Resource

Cause = Literal["preempted", "evicted", "out_of_memory", "deleted", "crashed", "failed_to_start", "time_limit"]


@dataclass(frozen=True)
class AgentLocation:
    """Where the agent lives on a node, and what the target has laid out for it."""

    python: str
    folder: str
    profile: str | None = None
    """A file that every shell reads first."""
    mount_root: str | None = None
    """Where absolute paths are really kept, on a machine that is not the node's to change."""
    halt_commands: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For "stop" and "down": what ends the node from inside, once its processes have gone."""
    programs: str | None = None
    """A folder for what the agent fetches, if nodes share one."""
    installer: str | None = None
    """In a container or a VM: the command that installs packages. The agent then writes the profile itself."""


@dataclass(frozen=True)
class Wait:
    """Why a node that has been asked for is not up."""

    stage: Literal["admission", "scheduling", "start"]
    since: float
    """When this stage began."""
    reason: str
    is_terminal: bool = False


@dataclass(frozen=True)
class Termination:
    """Why a node has gone, where it did not end itself."""

    cause: Cause
    reason: str
    at: float | None = None
    had_started: bool = True
    """Or may have."""


@dataclass(frozen=True)
class Node:
    resource: Deployed
    rank: int
    id: str
    """Differs each time that the node is made."""
    state: Literal["pending", "up", "stopped", "gone"]
    address: str
    cpus: float
    gpus: Sequence[str]
    site: AgentLocation
    wait: Wait | None = None
    ending: Termination | None = None
    has_deferred_job: bool = False
    """Work has been left for it, and it is not yet known to have taken that."""
    since: float | None = None
    """When it came to be in this state, if that is known."""
    left_output: Callable[[], AbstractContextManager[Channel]] | None = field(default=None, compare=False)
    """For a node that has gone but has left its files: asks for what its jobs wrote."""
    outside_address: str = ""
    """At which other tasks reach its open ports, where that is not `address`."""

    @property
    def name(self) -> str:
        """One resource may stand for several nodes."""
        return self.resource.name


@dataclass(frozen=True)
class Difference:
    path: str
    before: object
    after: object

    def __str__(self) -> str:
        before, after = ("none" if value is None else str(value) for value in (self.before, self.after))
        return f"{self.path}: {before} -> {after}" if len(before + after) <= 160 else f"{self.path} changed"


def compared(old: Resource, new: Resource, replaced_by: Collection[str]) -> tuple[bool, Sequence[Difference]]:
    """For the plugin's own resources, whose inputs no refresh rewrites. As `Target.compare` answers."""
    pairs = (Difference(key, old.inputs.get(key), new.inputs.get(key)) for key in sorted(old.inputs | new.inputs))
    changed = [pair for pair in pairs if pair.before != pair.after]
    forcing = [pair for pair in changed if pair.path in replaced_by]
    return bool(forcing), forcing or changed


@dataclass(frozen=True)
class Observation:
    nodes: Sequence[Node]
    """By rank."""
    missing: Sequence[Deployed] = ()
    """Other resources that have gone."""
    edits: Mapping[tuple[str, str], Sequence[Difference]] = field(default_factory=dict)
    """By resource: what others have changed."""
    leftovers: Sequence[Deployed] = ()
    """Nodes that have gone, but whose records are still there to delete."""
    used_by: Sequence[str] = ()
    """For what tasks share: the work of others, which deleting it would break."""
    endpoints: Sequence[str] | None = None
    """None where the head's own address serves."""
    is_ahead: bool = False
    """A node is newer than the one that the state has in its place."""
    why_no_stop: str | None = None
    """For nodes that cannot be stopped, on a target whose other nodes can."""
