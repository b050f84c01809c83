"""The `ssh` target. Planning is imported on first use, so that `status` does not load the task parser."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from skyiac.graph import Deployed, Resource
from skyiac.targets.api.nodes import Node, Observation
from skyiac.targets.api.placement import CapacityFailure, Offer, PlacementQuery
from skyiac.targets.api.target import Inventory, Orphans, Power
from skyiac.targets.hosts.target import HostTarget, host_nodes, not_kept, of_type, properties_of
from skyiac.targets.ssh import names
from skyiac.targets.ssh.claiming import claim_again, release, sweep
from skyiac.targets.ssh.observe import observe
from skyiac.targets.ssh.transport import HostTransport
from skyiac.transport import Transport

if TYPE_CHECKING:
    from skyiac.spec.tree import Findings


class _Power(Power):
    def stop(self, nodes: Sequence[Node]) -> None:
        for node in host_nodes(nodes):
            node.rpc.call("stop", folder=str(node.folder.path), node_id=node.id)

    def start(self, nodes: Sequence[Node]) -> None:
        claim_again(nodes[0].resource.outputs, [node.rank for node in nodes])


class _Orphans(Orphans):
    def collect_garbage(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        return sweep(owner, not_kept(names.CLAIM, known, keep), [claim.name for claim in of_type(names.CLAIM, keep)])


class SshTarget(HostTarget):
    node_types = (names.CLAIM,)
    replaced_by = names.REPLACED_BY
    has_default_timer = False
    power, orphans = _Power(), _Orphans()

    @cached_property
    def inventory(self) -> Inventory:  # type: ignore[override]
        from skyiac.targets.ssh import inventory

        return inventory

    def is_configured(self, query: PlacementQuery) -> bool:
        from skyiac.targets.ssh.pools import is_set_up

        return is_set_up(query) and not query.request.location.region

    def also_depends_on(self, query: PlacementQuery) -> object:
        from skyiac.targets.ssh.pools import as_written

        return as_written(query)

    def validate(self, query: PlacementQuery) -> Findings:
        from skyiac.targets.ssh.offers import check

        return check(query)

    def offers(self, query: PlacementQuery, findings: Findings) -> list[Offer]:
        from skyiac.targets.ssh.offers import offers

        return offers(query, findings)

    def refusal(self, error_text: str) -> CapacityFailure | None:
        why = error_text.partition(names.NO_ROOM)[2].partition("\n")[0].rstrip(".")
        return CapacityFailure("cloud", why) if why else None

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        return observe(resources[0], offline=offline)

    def connect(self, node: Node) -> Transport:
        return HostTransport(host_nodes([node])[0])

    def clear(self, resources: Sequence[Resource]) -> bool:
        """This also opens the connections, with any prompts, that the provider goes on to use."""
        return sum(release(properties_of(one)) for one in of_type(names.CLAIM, resources)) > 0
