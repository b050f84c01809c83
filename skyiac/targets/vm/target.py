"""The target for a cloud. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, cast

from skyiac.errors import SkyiacError
from skyiac.graph import Key, Resource
from skyiac.targets.api.target import (
    CapacityFailure,
    Exposure,
    Offer,
    PinnedPlacement,
    PlacementQuery,
    Shared,
    Target,
)
from skyiac.targets.vm import names

if TYPE_CHECKING:
    from skyiac.agent.node.paths import NodeState
    from skyiac.graph import Deployed
    from skyiac.spec.load import Loaded
    from skyiac.spec.tree import Findings
    from skyiac.targets.api.identity import ControllerIdentity, IdentityRequest
    from skyiac.targets.api.nodes import Difference, Node, Observation
    from skyiac.targets.api.target import Checked, GpuAvailability
    from skyiac.targets.vm.cloud import Cloud
    from skyiac.targets.vm.observe import Machine
    from skyiac.transport import Transport

_CONTAINER = "sky_container"


class CloudTarget(Target):
    runs_on_this_machine = False
    has_default_timer = True
    controls_ports = True
    bills = deletes_before_replacing = needs_bootstrap = True

    def __init__(self, cloud: Cloud) -> None:
        self._cloud, self.name, self.node_types = cloud, cloud.name, cloud.node_types
        # The stack's key serves all clouds, and any of them can look after it.
        self.type_prefixes: tuple[str, ...] = (f"{cloud.name}:", f"skyiac:{cloud.name}:", names.KEY_TYPE)
        self.filled_in = cloud.filled_in
        self.capacity = self.power = self.orphans = self.identity = self.inventory = self

    def is_configured(self, query: PlacementQuery) -> bool:
        return self._cloud.missing_login() is None

    def also_depends_on(self, query: PlacementQuery) -> object:
        from skyiac.targets.log_stores.registry import written_to_by_nodes
        from skyiac.targets.vm import ports
        from skyiac.targets.vm.order import settings_of, timers_of

        sections = {"aws", "gcp", "docker", "provision"}
        facts = [timers_of(query), query.task.config.model_dump(include=sections, exclude_defaults=True)]
        log_store = written_to_by_nodes(query.task, self.name)
        found: list[object] = [*facts] if log_store is None else [*facts, log_store]
        settings = settings_of(query, self.name)
        if (peers := ports.peers(query, self.name, settings)) is not None:
            found.append([ports.private_ports(query, self.name, settings), peers])
        return found

    def validate(self, query: PlacementQuery) -> Findings:
        from skyiac.targets.vm.capabilities import check

        findings = check(query, self.name)
        self._cloud.check(query, findings)
        return findings

    def offers(self, query: PlacementQuery, findings: Findings) -> list[Offer]:
        from skyiac.targets.vm.offers import offers

        return offers(self._cloud, query, findings)

    def compile(self, query: PlacementQuery, offer: Offer) -> list[Resource]:
        return []

    def resolve(self, pin: PinnedPlacement, known: Mapping[str, Any], *, offline: bool) -> PinnedPlacement:
        from skyiac.targets.vm.finder import LookupCache
        from skyiac.targets.vm.order import InstanceRequest

        order, find = InstanceRequest.of(pin), LookupCache(self.name, known, offline=offline)
        compiled = self._cloud.compile(order, pin.placement, find)
        notes = compiled.notes | ({"docker": order.container} if order.container else {})
        facts = {"found": find.found, "notes": notes, "most_minutes": compiled.most_minutes}
        return pin.model_copy(update={"resources": tuple(compiled.resources), **facts})

    def why_no_stop(self, pin: PinnedPlacement) -> str | None:
        return self._cloud.why_no_stop(pin.placement, pin.instance_request.get("settings", {}))

    def refusal(self, error_text: str) -> CapacityFailure | None:
        return self._cloud.refusal(error_text)

    def shared(
        self, stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
    ) -> list[Shared]:
        if not any(one.type.startswith(self.type_prefixes) for one in resources):
            return []
        key = Resource(type=names.KEY_TYPE, name=names.KEY[1], inputs={"owner": owner})
        return [Shared(name=names.KEY_HOLDER, summary="for the stack's machines, kept as a secret", resources=(key,))]

    def plan_identity(self, charge: IdentityRequest) -> ControllerIdentity:
        return self._cloud.plan_identity(charge, self)

    def reach_of(self, pin: PinnedPlacement) -> str:
        return self.name

    def host_controller(self, own: PinnedPlacement) -> dict[str, str]:
        return {}  # the SDKs find the machine's identity by themselves

    def exposure(self, pin: PinnedPlacement) -> Exposure:
        from skyiac.targets.vm.order import InstanceRequest

        order = InstanceRequest.of(pin)
        return Exposure(
            images=list(filter(None, (order.image_in(pin.placement.region or ""), order.container))),
            labels=[key for key, value in order.labels.items() if value],
            public_ports=[port for one in pin.open_ports if one.is_public for port in one.ports],
        )

    def diff(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        from skyiac.targets.vm.compare import compare

        return compare(self._cloud, old, new)

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        from skyiac.targets.vm.observe import observe

        return observe(self._cloud, resources, offline=offline)

    def bootstrap(
        self, nodes: Sequence[Node], variables: Mapping[str, str], say: Callable[[str], object], blank: Collection[str]
    ) -> None:
        from skyiac.targets.vm.bootstrap import bootstrap

        bootstrap(_machines(nodes), variables, say, blank)

    def load_credentials(self, owner: str, stored: Sequence[Deployed], reveal: Callable[[Key, str], str]) -> None:
        from skyiac.targets.vm import keyring

        for key in (resource for resource in stored if resource.type == names.KEY_TYPE):
            keyring.ensure(owner, key.id, partial(reveal, key.key, "privateKey"))

    def connect(self, node: Node) -> Transport:
        from skyiac.targets.vm.ssh import SshTransport

        [machine] = _machines([node])
        return SshTransport(machine.login, _CONTAINER if machine.access["container"] else None)

    def collect(self, node: Node) -> NodeState | None:
        from skyiac.targets.vm.remains import collect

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

    def find_orphans(self, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
        from skyiac.targets.vm.orphans import find

        return find(self._cloud, known, keep)

    def delete_orphans(self, orphans: Sequence[Resource]) -> None:
        from skyiac.targets.vm.orphans import remove

        remove(self._cloud, orphans)

    def collect_garbage(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        kept = {one.key for one in keep}  # an apply that has ended leaves no stray in a task
        return self._cloud.remove_shared([one for one in known if one.key not in kept])

    def check_access(self, query: PlacementQuery) -> list[Checked]:
        from skyiac.targets.vm.inventory import check_access

        return check_access(self._cloud, query)

    def gpu_availability(self, query: PlacementQuery) -> list[GpuAvailability]:
        return []


def _machines(nodes: Sequence[Node]) -> Sequence[Machine]:
    return cast("Sequence[Machine]", nodes)
