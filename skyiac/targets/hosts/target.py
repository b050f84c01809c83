"""What the targets for SSH pools and Slurm clusters do alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from skyiac.agent.node.paths import NodeState
from skyiac.graph import Deployed, Resource
from skyiac.targets.api.nodes import Difference, Node, compared
from skyiac.targets.api.placement import Exposure, Offer, PinnedPlacement, PlacementQuery
from skyiac.targets.api.target import ControllerIdentities, Target
from skyiac.targets.hosts.nodes import HostNode, collect


class _Identities(ControllerIdentities):
    """No controller runs on such hosts, but a plan names a task's scope when a controller elsewhere cannot reach it."""

    def reach_of(self, pin: PinnedPlacement) -> str:
        return pin.placement.where


class HostTarget(Target):
    replaced_by: tuple[str, ...]
    nodes_go_together = True
    identity = _Identities()

    def compile(self, query: PlacementQuery, offer: Offer) -> list[Resource]:
        inputs = {"owner": query.owner, "task": query.task.name, "nodes": query.task.spec.num_nodes}
        return [Resource(type=self.node_types[0], name=query.task.name, inputs=inputs | dict(offer.looked_up))]

    def exposure(self, pin: PinnedPlacement) -> Exposure:
        return Exposure(images=[one.inputs["image"] for one in pin.resources if one.inputs.get("image")])

    def diff(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        return compared(old, new, self.replaced_by)

    def collect(self, node: Node) -> NodeState | None:
        return collect(host_nodes([node])[0])


def of_type(resource_type: str, resources: Sequence[Resource]) -> list[Resource]:
    """Returns each such resource once, although it may stand for several nodes."""
    return list({resource.key: resource for resource in resources if resource.type == resource_type}.values())


def not_kept(resource_type: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[dict[str, Any]]:
    """The properties of the known resources whose tasks are not kept, which say where to look for garbage."""
    kept = {resource.name for resource in of_type(resource_type, keep)}
    return [
        properties_of(resource) for resource in known if resource.type == resource_type and resource.name not in kept
    ]


def host_nodes(nodes: Sequence[Node]) -> Sequence[HostNode]:
    return cast("Sequence[HostNode]", nodes)


def properties_of(resource: Resource) -> dict[str, Any]:
    return resource.outputs if isinstance(resource, Deployed) else resource.inputs
