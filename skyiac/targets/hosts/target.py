"""The base class of the SSH pool and Slurm targets, and the node type that both use."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from skyiac.agent.node.paths import NodeState
from skyiac.graph import Deployed, Resource
from skyiac.scratch import folder_until_exit
from skyiac.targets.api.nodes import AgentLocation, Difference, Node, compared
from skyiac.targets.api.placement import Exposure, Offer, PinnedPlacement, PlacementQuery
from skyiac.targets.api.target import ControllerIdentities, Target
from skyiac.targets.hosts.on_node.folder import Folder
from skyiac.targets.hosts.rpc import RpcClient

_EMPTY_THE_NODE = 'cd "$1" && chmod -R u+w . ; rm -rf "$1/home" "$1/mounts" "$1/bin" "$1/agent/settings.json"'

_collected: dict[str, NodeState] = {}
_collecting = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class HostNode(Node):
    """A node that is a folder on a shared host. All the nodes of a task belong to one resource."""

    rpc: RpcClient
    folder: Folder
    host: str

    @property
    def name(self) -> str:
        return f"{self.resource.name}-{self.rank}"


def agent_location(folder: Folder, python: str, halt_commands: Mapping[str, Sequence[str]]) -> AgentLocation:
    return AgentLocation(python, folder.agent.folder, str(folder.profile), str(folder.mount_root), halt_commands)


def empty_node_command(folder: Folder, first: str = ":", *arguments: str) -> list[str]:
    """Returns a command that deletes a node's files, except its job records and logs.

    `first` is a line of shell that runs beforehand. It finds `arguments` from $2 on.
    """
    return ["/bin/sh", "-c", f"{first}; {_EMPTY_THE_NODE}", "sh", str(folder.path), *arguments]


def collect(node: HostNode) -> NodeState | None:
    """Fetches a node's job records. Those of a node that has gone cannot change, so they are fetched only once."""
    with _collecting:
        if node.id in _collected:
            return _collected[node.id]
        folder = folder_until_exit()
        if not node.rpc.call("has_job_records", folder=str(node.folder.path), node_id=node.id):
            return None
        node.rpc.fetch(node.folder.agent.jobs, Path(folder))
        if node.state == "gone":
            _collected[node.id] = NodeState(folder)
        return NodeState(folder)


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
        return Exposure(images=[resource.inputs["image"] for resource in pin.resources if resource.inputs.get("image")])

    def diff(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        return compared(old, new, self.replaced_by)

    def collect(self, node: Node) -> NodeState | None:
        return collect(host_nodes([node])[0])


def of_type(resource_type: str, resources: Sequence[Resource]) -> list[Resource]:
    """Returns each such resource once, although it may stand for several nodes."""
    return list({resource.key: resource for resource in resources if resource.type == resource_type}.values())


def not_kept(resource_type: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[dict[str, Any]]:
    """Returns the properties of the known resources whose tasks are not kept. They say where to look for garbage."""
    kept = {resource.name for resource in of_type(resource_type, keep)}
    return [
        properties_of(resource) for resource in known if resource.type == resource_type and resource.name not in kept
    ]


def host_nodes(nodes: Sequence[Node]) -> Sequence[HostNode]:
    return cast("Sequence[HostNode]", nodes)


def properties_of(resource: Resource) -> dict[str, Any]:
    return resource.outputs if isinstance(resource, Deployed) else resource.inputs
