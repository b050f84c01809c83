"""The `slurm` target. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from skyiac.targets.api.target import CapacityFailure, DeferredJobs, Offer, PlacementQuery
from skyiac.targets.hosts.target import HostTarget, host_nodes, properties_of
from skyiac.targets.slurm import names

if TYPE_CHECKING:
    from skyiac.agent.node.paths import NodeState
    from skyiac.graph import Deployed, Resource
    from skyiac.spec.tree import Findings
    from skyiac.targets.api.identity import IdentityRequest
    from skyiac.targets.api.nodes import Node, Observation
    from skyiac.targets.api.target import Checked, GpuAvailability
    from skyiac.transport import Transport


class _DeferredJobFiles:
    limit = 256 << 20

    def host_names(self, nodes: Sequence[Node]) -> list[str]:
        return ["" for _ in nodes]  # their keepers tell them

    def leave(self, nodes: Sequence[Node], agent: bytes, parcel: bytes) -> None:
        host_nodes(nodes)[0].rpc.call("leave", parcel, folder=nodes[0].resource.outputs["folder"])

    def take_back(self, nodes: Sequence[Node]) -> None:
        host_nodes(nodes)[0].rpc.call("take_back", folder=nodes[0].resource.outputs["folder"])


class SlurmTarget(HostTarget):
    name = "slurm"
    type_prefixes: tuple[str, ...] = ("skyiac:slurm:",)
    node_types: tuple[str, ...] = (names.ALLOCATION,)
    replaced_by = names.REPLACED_BY
    has_default_timer = True
    deferred_jobs: DeferredJobs | None = _DeferredJobFiles()

    def __init__(self) -> None:
        self.orphans = self.identity = self.inventory = self

    def find_orphans(self, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
        return []

    def delete_orphans(self, orphans: Sequence[Resource]) -> None:
        return

    def plan_identity(self, request: IdentityRequest) -> None:
        return

    def is_configured(self, query: PlacementQuery) -> bool:
        from skyiac.targets.slurm.cluster import is_a_login_node, known_logins

        known, region = known_logins(query.task.config.slurm), query.request.location.region
        return region in known if region else bool(known) or is_a_login_node()

    def also_depends_on(self, query: PlacementQuery) -> object:
        """The time limit is in the script, and the order of layers decides among settings."""
        layers = [section.data() for layer in query.task.config_layers if (section := layer.get(self.name))]
        return [query.request.fields.max_duration, layers]

    def validate(self, query: PlacementQuery) -> Findings:
        from skyiac.targets.slurm.settings import check

        return check(query)

    def offers(self, query: PlacementQuery, findings: Findings) -> list[Offer]:
        from skyiac.targets.slurm.offers import offers

        return offers(query, findings)

    def refusal(self, error_text: str) -> CapacityFailure | None:
        found = re.search(r"\w*MaxSubmitJob\w*", error_text)
        return (
            CapacityFailure("cloud", f"you have as many jobs in the queue as Slurm allows ({found[0]})")
            if found
            else None
        )

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        from skyiac.targets.slurm.observe import observe

        return observe(resources[0], offline=offline)

    def connect(self, node: Node) -> Transport:
        from skyiac.targets.slurm.transport import StepTransport

        return StepTransport(host_nodes([node])[0])

    def collect(self, node: Node) -> NodeState | None:
        outputs = node.resource.outputs
        host_nodes([node])[0].rpc.call("see_out", folder=outputs["folder"], nodes=int(outputs["nodes"]))
        return super().collect(node)

    def clear(self, resources: Sequence[Resource]) -> bool:
        from skyiac.targets.slurm.allocating import release

        return sum(release(properties_of(one)) for one in self._own(resources)) > 0

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        from skyiac.targets.slurm.allocating import pull

        for allocation in self._own(resources):
            pull(allocation.inputs, variables)

    def collect_garbage(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        from skyiac.targets.slurm.allocating import sweep

        going = self._not_kept(known, keep)[0]
        return sweep(owner, list(map(properties_of, going)), [one.inputs for one in self._own(keep)])

    def check_access(self, query: PlacementQuery) -> list[Checked]:
        from skyiac.targets.slurm.inventory import check_access

        return check_access(query)

    def gpu_availability(self, query: PlacementQuery) -> list[GpuAvailability]:
        from skyiac.targets.slurm.inventory import stock

        return stock(query)
