"""The `kubernetes` target. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from skyiac.errors import SkyiacError
from skyiac.infra.kubernetes import names, stored
from skyiac.infra.kubernetes.names import Address
from skyiac.infra.nodes import Observation
from skyiac.names import CONTROLLER

if TYPE_CHECKING:
    from skyiac.agent.layout import NodeState
    from skyiac.graph import Deployed, Resource
    from skyiac.infra.inventory import Checked, Stock
    from skyiac.infra.nodes import Difference, Node
    from skyiac.infra.target import Exposure, Market, Offer, Parcels, Pin, Question, Refusal, Shared
    from skyiac.spec.load import Loaded
    from skyiac.spec.tree import Findings
    from skyiac.transport import Transport

_PREFIX = "kubernetes:"


class _SecretParcels:
    limit = 1 << 20

    def host_names(self, nodes: Sequence[Node]) -> list[str]:
        pods = [Address.of(node.resource) for node in nodes]
        return (
            [f"{pod.name}.{stored.cluster(nodes[0].resource)}.{pod.namespace}.svc" for pod in pods]
            if pods[1:]
            else [""]
        )

    def leave(self, nodes: Sequence[Node], agent: bytes, parcel: bytes) -> None:
        from skyiac.infra.kubernetes.secrets import leave_parcel

        leave_parcel(nodes, agent, parcel)

    def take_back(self, nodes: Sequence[Node]) -> None:
        from skyiac.infra.kubernetes.secrets import take_parcel_back

        take_parcel_back(nodes)


class KubernetesTarget:
    name = "kubernetes"
    type_prefixes: tuple[str, ...] = (_PREFIX,)
    node_types: tuple[str, ...] = (names.POD,)
    runs_on_this_machine = False
    can_stop = False
    has_default_timer = True
    controls_ports = True
    nodes_go_together = True
    parcels: Parcels | None = _SecretParcels()
    market: Market | None = None

    def is_at_hand(self, question: Question) -> bool:
        from skyiac.infra.kubernetes.kubeconfig import contexts
        from skyiac.infra.kubernetes.settings import contexts_for
        from skyiac.spec.config import POD_ONLY_SETTINGS, QUEUE_LABEL

        needs_pods = any(question.task.source.get("config", self.name, key) for key in POD_ONLY_SETTINGS)
        known, region = contexts(), question.request.location.region
        # With no cloud beside it, a region may as well be a cloud's.
        has_a_context = region in known.namespaces if region else any(contexts_for(question, known))
        return needs_pods or QUEUE_LABEL in question.request.fields.labels or has_a_context

    def also_depends_on(self, question: Question) -> object:
        from skyiac.spec.registry_login import logs_in_to_a_registry

        task = question.task
        layers = [section.data() for layer in task.config_layers if (section := layer.get(self.name))]
        facts: list[object] = [layers, logs_in_to_a_registry(task)]
        if question.request.fields.ports:
            from skyiac.infra.kubernetes.offers import first_settings

            facts += filter(None, [first_settings(question).private_ports])
        return facts

    def check(self, question: Question) -> Findings:
        from skyiac.infra.kubernetes.offers import check

        return check(question)

    def offers(self, question: Question, findings: Findings) -> list[Offer]:
        from skyiac.infra.kubernetes.offers import offers

        return offers(question, findings)

    def compile(self, question: Question, offer: Offer) -> list[Resource]:
        from skyiac.infra.kubernetes.offers import compile_offer

        return compile_offer(question, offer)

    def refusal(self, complaint: str) -> Refusal | None:
        return None

    def shared(
        self, stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
    ) -> list[Shared]:
        found = []
        if stack.queues:
            from skyiac.infra.kubernetes.queues import declared

            found += declared(stack, owner, before, offline=offline)
        if any(task.name == CONTROLLER for task in stack.tasks):
            from skyiac.infra.kubernetes.controller import identity

            found += identity(owner, resources, has_queues=bool(stack.queues))
        return found

    def host_controller(self, own: Pin) -> dict[str, str]:
        from skyiac.infra.kubernetes.controller import write_kubeconfig

        path = Path.home() / "kubeconfig"
        host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
        write_kubeconfig(path, own.resources[0], host, port)
        return {"KUBECONFIG": str(path)}

    def reach_of(self, pin: Pin) -> str:
        head = Address.of(pin.resources[0])
        return f"namespace {head.namespace}" + f" of {head.context}" * bool(head.context)

    def exposure(self, pin: Pin) -> Exposure:
        from skyiac.infra.kubernetes.exposure import exposure

        return exposure(pin.resources)

    def compare(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        from skyiac.infra.kubernetes.compare import compare

        return compare(old, new)

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        if offline:
            nodes = [stored.node(one, state="up") for one in resources if one.type == names.POD]
            return Observation(sorted(nodes, key=lambda node: node.rank))
        from skyiac.infra.kubernetes.observe import observe

        return observe(resources)

    def furnish(
        self, nodes: Sequence[Node], variables: Mapping[str, str], say: Callable[[str], object], blank: Collection[str]
    ) -> None:
        """A pod's own command does that."""

    def connect(self, node: Node) -> Transport:
        from skyiac.infra.kubernetes.transport import PodTransport

        return PodTransport(Address.of(node.resource))

    def collect(self, node: Node) -> NodeState | None:
        from skyiac.infra.kubernetes.remains import collect

        return collect(node)

    def stop(self, nodes: Sequence[Node]) -> None:
        raise SkyiacError("Pods cannot be stopped, only deleted.")

    def start(self, nodes: Sequence[Node]) -> None:
        raise SkyiacError("Pods are never stopped, so they cannot be started.")

    def clear(self, resources: Sequence[Resource]) -> bool:
        from skyiac.infra.kubernetes.removal import clear

        return clear(resources)

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        from skyiac.infra.kubernetes.secrets import put_pull_secret, uses_pull_secret

        if pod := next((one for one in resources if one.type == names.POD and uses_pull_secret(one)), None):
            put_pull_secret(pod, variables)

    def sweep(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        from skyiac.infra.kubernetes.removal import sweep

        return sweep(owner, *([one for one in some if one.type.startswith(_PREFIX)] for some in (known, keep)))

    def examine(self, question: Question) -> list[Checked]:
        from skyiac.infra.kubernetes.inventory import examine

        return examine(question)

    def stock(self, question: Question) -> list[Stock]:
        from skyiac.infra.kubernetes.inventory import stock

        return stock(question)
