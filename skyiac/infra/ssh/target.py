"""The `ssh` target. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from skyiac.graph import Deployed, Resource
from skyiac.infra.borrowed.target import BorrowedTarget, properties_of, tenants
from skyiac.infra.ssh import names
from skyiac.infra.target import Offer, Question, Refusal

if TYPE_CHECKING:
    from skyiac.infra.inventory import Checked, Stock
    from skyiac.infra.nodes import Node, Observation
    from skyiac.spec.tree import Findings
    from skyiac.transport import Transport


class SshTarget(BorrowedTarget):
    name = "ssh"
    type_prefixes: tuple[str, ...] = (names.CLAIM,)  # skyiac:ssh:Key is the clouds'
    node_types: tuple[str, ...] = (names.CLAIM,)
    replaced_by = names.REPLACED_BY
    can_stop = True
    has_default_timer = False

    def is_at_hand(self, question: Question) -> bool:
        from skyiac.infra.ssh.pools import is_set_up

        return is_set_up(question) and not question.request.location.region

    def also_depends_on(self, question: Question) -> object:
        from skyiac.infra.ssh.pools import as_written

        return as_written(question)

    def check(self, question: Question) -> Findings:
        from skyiac.infra.ssh.offers import check

        return check(question)

    def offers(self, question: Question, findings: Findings) -> list[Offer]:
        from skyiac.infra.ssh.offers import offers

        return offers(question, findings)

    def refusal(self, complaint: str) -> Refusal | None:
        why = complaint.partition(names.NO_ROOM)[2].partition("\n")[0].rstrip(".")
        return Refusal("cloud", why) if why else None

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        from skyiac.infra.ssh.observe import observe

        return observe(resources[0], offline=offline)

    def connect(self, node: Node) -> Transport:
        from skyiac.infra.ssh.transport import HostTransport

        return HostTransport(tenants([node])[0])

    def stop(self, nodes: Sequence[Node]) -> None:
        for node in tenants(nodes):
            node.steward.call("stop", folder=str(node.folder.path), node_id=node.id)

    def start(self, nodes: Sequence[Node]) -> None:
        from skyiac.infra.ssh.claiming import claim_again

        claim_again(nodes[0].resource.outputs, [node.rank for node in nodes])

    def clear(self, resources: Sequence[Resource]) -> bool:
        """This also opens the connections, with any prompts, that the plugin goes on to use."""
        from skyiac.infra.ssh.claiming import release

        return sum(release(properties_of(one)) for one in self._own(resources)) > 0

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        """A node needs nothing beside its folder."""

    def sweep(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        from skyiac.infra.ssh.claiming import sweep

        going, kept = self._not_kept(known, keep)
        return sweep(owner, list(map(properties_of, going)), kept)

    def examine(self, question: Question) -> list[Checked]:
        from skyiac.infra.ssh.inventory import examine

        return examine(question)

    def stock(self, question: Question) -> list[Stock]:
        from skyiac.infra.ssh.inventory import stock

        return stock(question)
