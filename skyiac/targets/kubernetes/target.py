"""The `kubernetes` target. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from skyiac.names import CONTROLLER
from skyiac.targets.api.nodes import Observation
from skyiac.targets.api.target import Target
from skyiac.targets.kubernetes import names, stored
from skyiac.targets.kubernetes.names import Address

if TYPE_CHECKING:
    from skyiac.agent.node.paths import NodeState
    from skyiac.graph import Deployed, Resource
    from skyiac.spec.load import Loaded
    from skyiac.spec.tree import Findings
    from skyiac.targets.api.identity import IdentityRequest
    from skyiac.targets.api.nodes import Difference, Node
    from skyiac.targets.api.target import (
        CapacityFailure,
        Checked,
        DeferredJobs,
        Exposure,
        GpuAvailability,
        Offer,
        PinnedPlacement,
        PlacementQuery,
        Shared,
    )
    from skyiac.transport import Transport

_PREFIX = "kubernetes:"


class _DeferredJobSecrets:
    limit = 1 << 20

    def host_names(self, nodes: Sequence[Node]) -> list[str]:
        pods = [Address.of(node.resource) for node in nodes]
        return (
            [f"{pod.name}.{stored.cluster(nodes[0].resource)}.{pod.namespace}.svc" for pod in pods]
            if pods[1:]
            else [""]
        )

    def leave(self, nodes: Sequence[Node], agent: bytes, parcel: bytes) -> None:
        from skyiac.targets.kubernetes.secrets import leave_deferred_job

        leave_deferred_job(nodes, agent, parcel)

    def take_back(self, nodes: Sequence[Node]) -> None:
        from skyiac.targets.kubernetes.secrets import withdraw_deferred_job

        withdraw_deferred_job(nodes)


class KubernetesTarget(Target):
    name = "kubernetes"
    type_prefixes: tuple[str, ...] = (_PREFIX,)
    node_types: tuple[str, ...] = (names.POD,)
    runs_on_this_machine = False
    has_default_timer = True
    controls_ports = True
    nodes_go_together = True
    deferred_jobs: DeferredJobs | None = _DeferredJobSecrets()

    def __init__(self) -> None:
        self.orphans = self.identity = self.inventory = self

    def find_orphans(self, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
        return []

    def delete_orphans(self, orphans: Sequence[Resource]) -> None:
        return

    def plan_identity(self, request: IdentityRequest) -> None:
        return

    def is_configured(self, query: PlacementQuery) -> bool:
        from skyiac.spec.config import POD_ONLY_SETTINGS, QUEUE_LABEL
        from skyiac.targets.kubernetes.kubeconfig import contexts
        from skyiac.targets.kubernetes.settings import contexts_for

        needs_pods = any(query.task.source.get("config", self.name, key) for key in POD_ONLY_SETTINGS)
        known, region = contexts(), query.request.location.region
        # With no cloud beside it, a region may as well be a cloud's.
        has_a_context = region in known.namespaces if region else any(contexts_for(query, known))
        return needs_pods or QUEUE_LABEL in query.request.fields.labels or has_a_context

    def also_depends_on(self, query: PlacementQuery) -> object:
        from skyiac.spec.registry_login import logs_in_to_a_registry

        task = query.task
        layers = [section.data() for layer in task.config_layers if (section := layer.get(self.name))]
        facts: list[object] = [layers, logs_in_to_a_registry(task)]
        if query.request.fields.ports:
            from skyiac.targets.kubernetes.offers import first_settings

            facts += filter(None, [first_settings(query).private_ports])
        return facts

    def validate(self, query: PlacementQuery) -> Findings:
        from skyiac.targets.kubernetes.offers import check

        return check(query)

    def offers(self, query: PlacementQuery, findings: Findings) -> list[Offer]:
        from skyiac.targets.kubernetes.offers import offers

        return offers(query, findings)

    def compile(self, query: PlacementQuery, offer: Offer) -> list[Resource]:
        from skyiac.targets.kubernetes.offers import compile_offer

        return compile_offer(query, offer)

    def refusal(self, error_text: str) -> CapacityFailure | None:
        return None

    def shared(
        self, stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
    ) -> list[Shared]:
        found = []
        if stack.queues:
            from skyiac.targets.kubernetes.queues import declared

            found += declared(stack, owner, before, offline=offline)
        if any(task.name == CONTROLLER for task in stack.tasks):
            from skyiac.targets.kubernetes.controller import identity

            found += identity(owner, resources, has_queues=bool(stack.queues))
        return found

    def host_controller(self, own: PinnedPlacement) -> dict[str, str]:
        from skyiac.targets.kubernetes.controller import write_kubeconfig

        path = Path.home() / "kubeconfig"
        host, port = (os.environ[f"KUBERNETES_SERVICE_{part}"] for part in ("HOST", "PORT"))
        write_kubeconfig(path, own.resources[0], host, port)
        return {"KUBECONFIG": str(path)}

    def reach_of(self, pin: PinnedPlacement) -> str:
        head = Address.of(pin.resources[0])
        return f"namespace {head.namespace}" + f" of {head.context}" * bool(head.context)

    def exposure(self, pin: PinnedPlacement) -> Exposure:
        from skyiac.targets.kubernetes.exposure import exposure

        return exposure(pin.resources)

    def diff(self, old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
        from skyiac.targets.kubernetes.compare import compare

        return compare(old, new)

    def observe(self, resources: Sequence[Deployed], *, offline: bool = False) -> Observation:
        if offline:
            nodes = [stored.node(one, state="up") for one in resources if one.type == names.POD]
            return Observation(sorted(nodes, key=lambda node: node.rank))
        from skyiac.targets.kubernetes.observe import observe

        return observe(resources)

    def bootstrap(
        self, nodes: Sequence[Node], variables: Mapping[str, str], say: Callable[[str], object], blank: Collection[str]
    ) -> None:
        """A pod's own command does that."""

    def connect(self, node: Node) -> Transport:
        from skyiac.targets.kubernetes.transport import PodTransport

        return PodTransport(Address.of(node.resource))

    def collect(self, node: Node) -> NodeState | None:
        from skyiac.targets.kubernetes.remains import collect

        return collect(node)

    def clear(self, resources: Sequence[Resource]) -> bool:
        from skyiac.targets.kubernetes.removal import clear

        return clear(resources)

    def prepare(self, resources: Sequence[Resource], variables: Mapping[str, str]) -> None:
        from skyiac.targets.kubernetes.secrets import put_pull_secret, uses_pull_secret

        if pod := next((one for one in resources if one.type == names.POD and uses_pull_secret(one)), None):
            put_pull_secret(pod, variables)

    def collect_garbage(self, owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
        from skyiac.targets.kubernetes.removal import sweep

        return sweep(owner, *([one for one in some if one.type.startswith(_PREFIX)] for some in (known, keep)))

    def check_access(self, query: PlacementQuery) -> list[Checked]:
        from skyiac.targets.kubernetes.inventory import check_access

        return check_access(query)

    def gpu_availability(self, query: PlacementQuery) -> list[GpuAvailability]:
        from skyiac.targets.kubernetes.inventory import stock

        return stock(query)
