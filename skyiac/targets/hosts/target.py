"""What the `ssh` and `slurm` targets do alike. Imports wait until they are needed: every command comes through here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from skyiac.graph import Deployed, Resource
from skyiac.targets.api.nodes import Difference, compared
from skyiac.targets.api.target import (
    Exposure,
    Offer,
    PinnedPlacement,
    PlacementQuery,
    Shared,
    Target,
)

if TYPE_CHECKING:
    from skyiac.agent.node.paths import NodeState
    from skyiac.spec.load import Loaded
    from skyiac.targets.api.nodes import Node
    from skyiac.targets.hosts.nodes import HostNode


class HostTarget(Target):
    name: str
    node_types: tuple[str, ...]
    replaced_by: tuple[str, ...]
    runs_on_this_machine = False
    controls_ports = False
    nodes_go_together = True

    def compile(self, query: PlacementQuery, offer: Offer) -> list[Resource]:
        inputs = {"owner": query.owner, "task": query.task.name, "nodes": query.task.spec.num_nodes}
        return [Resource(type=self.node_types[0], name=query.task.name, inputs=inputs | dict(offer.looked_up))]

    def shared(
        self, stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
    ) -> list[Shared]:
        return []

    def reach_of(self, pin: PinnedPlacement) -> str:
        return pin.placement.where

    def host_controller(self, own: PinnedPlacement) -> dict[str, str]:
        return {}  # no controller is placed here

    def exposure(self, pin: PinnedPlacement) -> Exposure:
        return Exposure(images=[one.inputs["image"] for one in pin.resources if one.inputs.get("image")])

    def diff(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        return compared(old, new, self.replaced_by)

    def bootstrap(
        self, nodes: Sequence[Node], variables: Mapping[str, str], say: Callable[[str], object], blank: Collection[str]
    ) -> None:
        """A node is furnished before it is up."""

    def collect(self, node: Node) -> NodeState | None:
        from skyiac.targets.hosts.nodes import collect

        return collect(host_nodes([node])[0])

    def _own(self, resources: Sequence[Resource]) -> list[Resource]:
        """Each of them once, though it stands for several nodes."""
        return list({one.key: one for one in resources if one.type in self.node_types}.values())

    def _not_kept(self, known: Sequence[Resource], keep: Sequence[Resource]) -> tuple[list[Resource], list[str]]:
        """For a sweep: where to look, and the tasks that stay."""
        kept = [one.name for one in self._own(keep)]
        return [one for one in known if one.type in self.node_types and one.name not in kept], kept


def host_nodes(nodes: Sequence[Node]) -> Sequence[HostNode]:
    return cast("Sequence[HostNode]", nodes)


def properties_of(resource: Resource) -> dict[str, Any]:
    return resource.outputs if isinstance(resource, Deployed) else resource.inputs
