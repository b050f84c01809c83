"""The `slurm` target. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from skyiac.errors import SkyiacError
from skyiac.infra.borrowed.target import BorrowedTarget, properties_of, tenants
from skyiac.infra.slurm import names
from skyiac.infra.target import Offer, Parcels, Question, Refusal

if TYPE_CHECKING:
    from skyiac.agent.layout import NodeState
    from skyiac.graph import Deployed, Resource
    from skyiac.infra.inventory import Checked, Stock
    from skyiac.infra.nodes import Node, Observation
    from skyiac.spec.tree import Findings
    from skyiac.transport import Transport


class _FileParcels:
    limit = 256 << 20

    def host_names(self, nodes: Sequence[Node]) -> list[str]:
        return ["" for _ in nodes]  # their keepers tell them

    def leave(self, nodes: Sequence[Node], agent: bytes, parcel: bytes) -> None:
        tenants(nodes)[0].steward.call("leave", parcel, folder=nodes[0].resource.outputs["folder"])

    def take_back(self, nodes: Sequence[Node]) -> None:
        tenants(nodes)[0].steward.call("take_back", folder=nodes[0].resource.outputs["folder"])


class SlurmTarget(BorrowedTarget):
    name = "slurm"
    type_prefixes: tuple[str, ...] = ("skyiac:slurm:",)
    node_types: tuple[str, ...] = (names.ALLOCATION,)
    replaced_by = names.REPLACED_BY
    can_stop = False
    has_default_timer = True
    parcels: Parcels | None = _FileParcels()

    def is_at_hand(self, question: Question) -> bool:
        from skyiac.infra.slurm.cluster import is_a_login_node, known_logins

        known, region = known_logins(question.task.config.slurm), question.request.location.region
        return region in known if region else bool(known) or is_a_login_node()

    def also_depends_on(self, question: Question) -> object:
        """The time limit is in the script, and the order of layers decides among settings."""
        layers = [section.data() for layer in question.task.config_layers if (section := layer.get(self.name))]
        return [question.request.fields.max_duration, layers]

    def check(self, question: Question) -> Findings:
        from skyiac.infra.slurm.settings import check

        return check(question)

    def offers(self, question: Question, findings: Findings) -> list[Offer]:
        from skyiac.infra.slurm.offers import offers

        return offers(question, findings)

    def refusal(self, complaint: str) -> Refusal | None:
        found = re.search(r"\w*MaxSubmitJob\w*", complaint)
        return Refusal("cloud", f"you have as many jobs in the queue as Slurm allows ({found[0]})") if found else None

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        from skyiac.infra.slurm.observe import observe

        return observe(resources[0], offline=offline)

    def connect(self, node: Node) -> Transport:
        from skyiac.infra.slurm.transport import StepTransport

        return StepTransport(tenants([node])[0])

    def collect(self, node: Node) -> NodeState | None:
        outputs = node.resource.outputs
        tenants([node])[0].steward.call("see_out", folder=outputs["folder"], nodes=int(outputs["nodes"]))
        return super().collect(node)

    def stop(self, nodes: Sequence[Node]) -> None:
        raise SkyiacError("An allocation cannot be stopped, only given back.")

    def start(self, nodes: Sequence[Node]) -> None:
        raise SkyiacError("An allocation is never stopped, so it cannot be started.")

    def clear(self, resources: Sequence[Resource]) -> bool:
        from skyiac.infra.slurm.allocating import release

        return sum(release(properties_of(one)) for one in self._own(resources)) > 0

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        from skyiac.infra.slurm.allocating import pull

        for allocation in self._own(resources):
            pull(allocation.inputs, variables)

    def sweep(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        from skyiac.infra.slurm.allocating import sweep

        going = self._not_kept(known, keep)[0]
        return sweep(owner, list(map(properties_of, going)), [one.inputs for one in self._own(keep)])

    def examine(self, question: Question) -> list[Checked]:
        from skyiac.infra.slurm.inventory import examine

        return examine(question)

    def stock(self, question: Question) -> list[Stock]:
        from skyiac.infra.slurm.inventory import stock

        return stock(question)
