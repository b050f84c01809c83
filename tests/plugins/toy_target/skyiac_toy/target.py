"""The six methods that every target has."""

import os
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from skyiac.targets.api import (
    AgentLocation,
    Deployed,
    Difference,
    Findings,
    Folder,
    Node,
    Observation,
    Offer,
    Placement,
    PlacementQuery,
    Resource,
    SubprocessTransport,
    Target,
    Transport,
    compared,
)
from skyiac_toy import NODE
from skyiac_toy.config import ToyConfig
from skyiac_toy.provider import ToyNode, id_of


class ToyTarget(Target):
    node_types = (NODE,)

    def validate(self, query: PlacementQuery) -> Findings:
        findings = Findings()
        if query.request.fields.image_id:
            findings.errors.append(query.diagnostic("toy runs no images. Remove it.", "image_id"))
        return findings

    def offers(self, query: PlacementQuery, findings: Findings) -> list[Offer]:
        if query.request.accelerator:
            findings.errors.append(query.diagnostic("toy has no accelerators. Remove it.", "accelerators"))
            return []
        config = query.task.config.section(self.name, ToyConfig) or ToyConfig()
        found = {"root": config.root or platformdirs.user_cache_dir("skyiac-toy"), "python": config.python}
        return [Offer(Placement(infra=self.name, node_hourly_usd=config.hourly_usd), looked_up=found)]

    def compile(self, query: PlacementQuery, offer: Offer) -> list[Resource]:
        resources = []
        for rank in range(query.task.spec.num_nodes):
            name = f"{query.task.name}-{rank}"
            folder = f"{offer.looked_up['root']}/{query.owner}.{name}"
            inputs = {"owner": query.owner, "rank": rank, "folder": folder, "python": offer.looked_up["python"]}
            resources.append(Resource(type=NODE, name=name, inputs=inputs))
        return resources

    def diff(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        return compared(old, new, ToyNode.replaced_by)

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        return Observation(sorted(map(_node, resources), key=lambda node: node.rank))

    def connect(self, node: Node) -> Transport:
        return SubprocessTransport({"PATH": os.defpath, **Folder(Path(node.resource.inputs["folder"])).variables()})


def _node(resource: Deployed) -> Node:
    folder, node_id = resource.inputs["folder"], resource.outputs["nodeId"]
    return Node(
        resource=resource,
        rank=int(resource.inputs["rank"]),
        id=node_id,
        state="up" if id_of(folder) == node_id else "gone",
        address="127.0.0.1",
        cpus=1,
        gpus=[],
        agent_location=AgentLocation(
            python=resource.inputs["python"],
            folder=Folder(Path(folder)).agent.folder,
            halt_commands={"down": ["rm", "-rf", folder]},
        ),
    )
