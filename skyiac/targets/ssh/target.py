"""The `ssh` target. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from skyiac.graph import Deployed, Resource
from skyiac.targets.api.target import CapacityFailure, Offer, PlacementQuery
from skyiac.targets.hosts.target import HostTarget, host_nodes, properties_of
from skyiac.targets.ssh import names

if TYPE_CHECKING:
    from skyiac.spec.tree import Findings
    from skyiac.targets.api.identity import IdentityRequest
    from skyiac.targets.api.nodes import Node, Observation
    from skyiac.targets.api.target import Checked, GpuAvailability, PinnedPlacement
    from skyiac.transport import Transport


class SshTarget(HostTarget):
    name = "ssh"
    type_prefixes: tuple[str, ...] = (names.CLAIM,)  # skyiac:ssh:Key is the clouds'
    node_types: tuple[str, ...] = (names.CLAIM,)
    replaced_by = names.REPLACED_BY
    has_default_timer = False

    def __init__(self) -> None:
        self.power = self.orphans = self.identity = self.inventory = self

    def find_orphans(self, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
        return []

    def delete_orphans(self, orphans: Sequence[Resource]) -> None:
        return

    def why_no_stop(self, pin: PinnedPlacement) -> str | None:
        return None

    def plan_identity(self, request: IdentityRequest) -> None:
        return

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
        from skyiac.targets.ssh.observe import observe

        return observe(resources[0], offline=offline)

    def connect(self, node: Node) -> Transport:
        from skyiac.targets.ssh.transport import HostTransport

        return HostTransport(host_nodes([node])[0])

    def stop(self, nodes: Sequence[Node]) -> None:
        for node in host_nodes(nodes):
            node.rpc.call("stop", folder=str(node.folder.path), node_id=node.id)

    def start(self, nodes: Sequence[Node]) -> None:
        from skyiac.targets.ssh.claiming import claim_again

        claim_again(nodes[0].resource.outputs, [node.rank for node in nodes])

    def clear(self, resources: Sequence[Resource]) -> bool:
        """This also opens the connections, with any prompts, that the plugin goes on to use."""
        from skyiac.targets.ssh.claiming import release

        return sum(release(properties_of(one)) for one in self._own(resources)) > 0

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        """A node needs nothing beside its folder."""

    def collect_garbage(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        from skyiac.targets.ssh.claiming import sweep

        going, kept = self._not_kept(known, keep)
        return sweep(owner, list(map(properties_of, going)), kept)

    def check_access(self, query: PlacementQuery) -> list[Checked]:
        from skyiac.targets.ssh.inventory import check_access

        return check_access(query)

    def gpu_availability(self, query: PlacementQuery) -> list[GpuAvailability]:
        from skyiac.targets.ssh.inventory import stock

        return stock(query)
