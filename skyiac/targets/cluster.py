"""A task's resources, as they are now."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from skyiac.errors import SkyiacError
from skyiac.graph import Deployed, GroupKey
from skyiac.targets.api.nodes import Node, Observation, Termination, Wait
from skyiac.targets.api.target import Power, Target
from skyiac.targets.registry import target_of
from skyiac.targets.storage_drivers import core_of, driver_for, store_of

ClusterStatus = Literal["UP", "STOPPED", "PENDING", "INIT", "DOWN"]


@dataclass(frozen=True)
class Cluster:
    key: GroupKey
    target: Target
    resources: Sequence[Deployed]
    """As in the state, which does not yet know of nodes that have gone."""
    seen: Observation

    @classmethod
    def observe(cls, key: GroupKey, resources: Sequence[Deployed], *, offline: bool = False) -> "Cluster":
        target = target_of(resources[0].type)
        if key.is_data:
            return cls(key, target, resources, Observation([], missing=() if offline else _gone(key, resources)))
        seen = target.observe(resources, offline=offline)
        as_seen = {node.resource.key: node.resource for node in seen.nodes}
        return cls(key, target, [as_seen.get(one.key, one) for one in resources], seen)

    def again(self) -> "Cluster":
        return self.observe(self.key, self.resources)

    @property
    def task(self) -> str:
        """The name of the task, for the group of a task's nodes."""
        return self.key.name

    @property
    def power(self) -> Power:
        if self.target.power is None:
            raise SkyiacError(f"The nodes of {self.task} are on {self.target.name}, which cannot stop or start them.")
        return self.target.power

    @property
    def nodes(self) -> Sequence[Node]:
        return self.seen.nodes

    @property
    def nodes_left(self) -> list[Node]:
        return [node for node in self.nodes if node.state != "gone"]

    @property
    def nodes_with_files(self) -> list[Node]:
        return [node for node in self.nodes if node.state != "gone" or node.left_output]

    @property
    def head(self) -> Node | None:
        return next((node for node in self.nodes if node.rank == 0), None)

    @property
    def id(self) -> str:
        """Changes when any node is made anew."""
        return "+".join(node.id for node in self.nodes)

    @property
    def existing(self) -> list[Deployed]:
        gone = {one.key for one in (*(node.resource for node in self.nodes_that_are("gone")), *self.seen.missing)}
        parts = {resource.key for resource in self.resources if gone.intersection(resource.after)}
        return [resource for resource in self.resources if resource.key not in gone | parts]

    @property
    def has_gaps(self) -> bool:
        """The state holds something that has gone."""
        return len(self.existing) < len(self.resources)

    @property
    def status(self) -> ClusterStatus:
        """INIT is anything in between: some nodes are up or stopped, and others are not."""
        states = {node.state for node in self.nodes}
        if states <= {"gone"}:
            return "DOWN"
        if [node.rank for node in self.nodes] != list(range(len(self.nodes))):
            return "INIT"
        if "pending" in states and states <= {"pending", "up"}:
            return "PENDING"
        return "INIT" if len(states) > 1 else "UP" if states == {"up"} else "STOPPED"

    @property
    def has_deferred_job(self) -> bool:
        return self.head is not None and self.head.has_deferred_job

    @property
    def may_have_read_deferred_job(self) -> bool:
        """A node that has a machine may have been given a copy, which cannot be taken back."""
        return self.has_deferred_job and not all(node.wait and node.wait.stage != "start" for node in self.nodes)

    @property
    def wait(self) -> Wait | None:
        """Of the node that is the furthest from being up."""
        stages = ("admission", "scheduling", "start")
        waits = [node.wait for node in self.nodes if node.wait]
        return min(waits, key=lambda wait: (not wait.is_terminal, stages.index(wait.stage)), default=None)

    @property
    def ending(self) -> Termination | None:
        """Of the nodes that were taken away, the one that says the most."""
        endings = [node.ending for node in self.nodes if node.ending]
        return min(endings, key=lambda ending: ending.cause == "deleted", default=None)

    def nodes_that_are(self, state: str) -> list[Node]:
        return [node for node in self.nodes if node.state == state]


def _gone(group: GroupKey, resources: Sequence[Deployed]) -> Sequence[Deployed]:
    """Data is taken to be there until it is seen not to be, so that no login is needed to keep it."""
    core = core_of(group, resources)
    with suppress(SkyiacError):
        return () if core is None or driver_for(store_of(group)).exists(core) else resources
    return ()
