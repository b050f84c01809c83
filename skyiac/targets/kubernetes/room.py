"""Whether a task's pods would fit if the cluster were empty. Being full for now is only a reason to wait."""

from collections.abc import Sequence
from typing import NamedTuple

from skyiac.names import counted
from skyiac.spec.resources import DEFAULT_DISK_GB
from skyiac.spec.tree import Findings
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.kubernetes.fitting import IF_IT_SCALES, Fit, allocatable
from skyiac.targets.kubernetes.names import Manifest


class _Need(NamedTuple):
    field: str
    resource: str
    amount: float
    unit: str

    def on(self, node: Manifest) -> float:
        return allocatable(node, self.resource) / (1e9 if self.unit == "GB" else 1)


def check_room(query: PlacementQuery, fit: Fit, nodes: Sequence[Manifest], findings: Findings) -> None:
    nodes, disk = list(filter(fit.allows, nodes)), query.request.fields.disk_size
    needs = [_Need("cpus", "cpu", fit.cpus, "CPUs"), _Need("memory", "memory", fit.memory_gb, "GB")]
    needs += [_Need("disk_size", "ephemeral-storage", disk, "GB")] if disk != DEFAULT_DISK_GB else []
    needs += [_Need("accelerators", fit.resource, fit.devices, "GPUs")] if fit.resource else []
    for need in needs:
        if (most := max(map(need.on, nodes), default=0)) < need.amount:
            message = f"asks for {need.amount:g} {need.unit}, but the largest node that fits has {most:.4g}. Lower it."
            findings.errors.append(query.says(f"{message} {IF_IT_SCALES}", need.field))
    room = sum(min(int(need.on(node) / need.amount + 1e-9) for need in needs) for node in nodes)
    if not findings.errors and room < query.task.spec.num_nodes:
        message = (
            f"is {query.task.spec.num_nodes}, but the whole cluster has room for {counted(room, 'pod')} of "
            f"{fit.cpus:g} CPUs and {fit.memory_gb:g} GB. Ask for fewer, or set smaller cpus and memory."
        )
        findings.errors.append(query.task.source.says(f"{message} {IF_IT_SCALES}", "num_nodes"))
