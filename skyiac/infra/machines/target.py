"""The target for a cloud. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.infra.machines import names
from skyiac.infra.target import Exposure, Market, Offer, Parcels, Pin, Question, Refusal, Shared

if TYPE_CHECKING:
    from skyiac.agent.layout import NodeState
    from skyiac.graph import Deployed
    from skyiac.infra.delegation import Charge, Delegation
    from skyiac.infra.inventory import Checked, Stock
    from skyiac.infra.machines.cloud import Cloud
    from skyiac.infra.machines.observe import Machine
    from skyiac.infra.nodes import Difference, Node, Observation
    from skyiac.spec.load import Loaded
    from skyiac.spec.tree import Findings
    from skyiac.transport import Transport

_CONTAINER = "sky_container"


class CloudTarget:
    runs_on_this_machine = False
    can_stop = True
    has_default_timer = True
    controls_ports = True
    nodes_go_together = False
    parcels: Parcels | None = None

    def __init__(self, cloud: Cloud) -> None:
        self._cloud, self.name, self.node_types = cloud, cloud.name, cloud.node_types
        # The stack's key serves all clouds, and any of them can look after it.
        self.type_prefixes: tuple[str, ...] = (f"{cloud.name}:", f"skyiac:{cloud.name}:", names.KEY_TYPE)
        self.filled_in = cloud.filled_in
        self.market: Market | None = self

    def is_at_hand(self, question: Question) -> bool:
        return self._cloud.missing_login() is None

    def also_depends_on(self, question: Question) -> object:
        from skyiac.infra.log_stores.registry import written_to_by_nodes
        from skyiac.infra.machines import ports
        from skyiac.infra.machines.order import settings_of, timers_of

        sections = {"aws", "gcp", "docker", "provision"}
        facts = [timers_of(question), question.task.config.model_dump(include=sections, exclude_defaults=True)]
        log_store = written_to_by_nodes(question.task, self.name)
        found: list[object] = [*facts] if log_store is None else [*facts, log_store]
        settings = settings_of(question, self.name)
        if (peers := ports.peers(question, self.name, settings)) is not None:
            found.append([ports.private_ports(question, self.name, settings), peers])
        return found

    def check(self, question: Question) -> Findings:
        from skyiac.infra.machines.capabilities import check

        findings = check(question, self.name)
        self._cloud.check(question, findings)
        return findings

    def offers(self, question: Question, findings: Findings) -> list[Offer]:
        from skyiac.infra.machines.offers import offers

        return offers(self._cloud, question, findings)

    def compile(self, question: Question, offer: Offer) -> list[Resource]:
        return []

    def settle(self, pin: Pin, known: Mapping[str, Any], *, offline: bool) -> Pin:
        from skyiac.infra.machines.finder import Finder
        from skyiac.infra.machines.order import Order

        order, find = Order.of(pin), Finder(self.name, known, offline=offline)
        compiled = self._cloud.compile(order, pin.placement, find)
        notes = compiled.notes | ({"docker": order.container} if order.container else {})
        facts = {"found": find.found, "notes": notes, "most_minutes": compiled.most_minutes}
        return pin.model_copy(update={"resources": tuple(compiled.resources), **facts})

    def why_no_stop(self, pin: Pin) -> str | None:
        return self._cloud.why_no_stop(pin.placement, pin.blueprint.get("settings", {}))

    def refusal(self, complaint: str) -> Refusal | None:
        return self._cloud.refusal(complaint)

    def shared(
        self, stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
    ) -> list[Shared]:
        if not any(one.type.startswith(self.type_prefixes) for one in resources):
            return []
        key = Resource(type=names.KEY_TYPE, name=names.KEY[1], inputs={"owner": owner})
        return [Shared(name=names.KEY_HOLDER, summary="for the stack's machines, kept as a secret", resources=(key,))]

    def delegate(self, charge: Charge) -> Delegation:
        return self._cloud.delegate(charge, self)

    def reach_of(self, pin: Pin) -> str:
        return self.name

    def host_controller(self, own: Pin) -> dict[str, str]:
        return {}  # the SDKs find the machine's identity by themselves

    def exposure(self, pin: Pin) -> Exposure:
        from skyiac.infra.machines.order import Order

        order = Order.of(pin)
        return Exposure(
            images=list(filter(None, (order.image_in(pin.placement.region or ""), order.container))),
            labels=[key for key, value in order.labels.items() if value],
            public_ports=[port for one in pin.open_ports if one.is_public for port in one.ports],
        )

    def compare(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        from skyiac.infra.machines.compare import compare

        return compare(self._cloud, old, new)

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        from skyiac.infra.machines.observe import observe

        return observe(self._cloud, resources, offline=offline)

    def furnish(
        self, nodes: Sequence[Node], variables: Mapping[str, str], say: Callable[[str], object], blank: Collection[str]
    ) -> None:
        from skyiac.infra.machines.furnishing import furnish

        furnish(_machines(nodes), variables, say, blank)

    def connect(self, node: Node) -> Transport:
        from skyiac.infra.machines.ssh import SshTransport

        [machine] = _machines([node])
        return SshTransport(machine.login, _CONTAINER if machine.access["container"] else None)

    def collect(self, node: Node) -> NodeState | None:
        from skyiac.infra.machines.remains import collect

        return collect(self._cloud, _machines([node])[0].access, node.id)

    def stop(self, nodes: Sequence[Node]) -> None:
        self._power(nodes, "stop")

    def start(self, nodes: Sequence[Node]) -> None:
        self._power(nodes, "start")

    def _power(self, nodes: Sequence[Node], action: Literal["start", "stop"]) -> None:
        machines = _machines(nodes)
        if instances := {one.instance.name: one.instance for one in machines if one.instance}:
            try:
                self._cloud.power(machines[0].access, list(instances.values()), action)
            except SkyiacError as error:
                if action == "start" and (refusal := self.refusal(str(error))):
                    raise SkyiacError(
                        f"The nodes cannot start: {refusal.reason}. Their disks are in that zone, so try again later, "
                        "or destroy the stack to start anew elsewhere."
                    ) from error
                raise

    def clear(self, resources: Sequence[Resource]) -> bool:
        self._cloud.remove_shared(resources)  # the strays of tasks go before each apply
        return False

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        """A registry's password goes straight to each node, when it is furnished."""

    def strays(self, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
        from skyiac.infra.machines.strays import find

        return find(self._cloud, known, keep)

    def remove(self, strays: Sequence[Resource]) -> None:
        from skyiac.infra.machines.strays import remove

        remove(self._cloud, strays)

    def sweep(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        kept = {one.key for one in keep}  # an apply that has ended leaves no stray in a task
        return self._cloud.remove_shared([one for one in known if one.key not in kept])

    def examine(self, question: Question) -> list[Checked]:
        from skyiac.infra.machines.inventory import examine

        return examine(self._cloud, question)

    def stock(self, question: Question) -> list[Stock]:
        return []


def _machines(nodes: Sequence[Node]) -> Sequence[Machine]:
    return cast("Sequence[Machine]", nodes)
