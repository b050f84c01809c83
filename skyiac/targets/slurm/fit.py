"""Checks that a partition could ever run a task, and sizes the request. A busy partition is only a reason to wait."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from skyiac.errors import Diagnostic, InputError, did_you_mean
from skyiac.names import counted
from skyiac.spec.models.accelerators import Accelerator
from skyiac.targets.api.gpus import plain
from skyiac.targets.slurm.cluster import ComputeNode, Gres, Partition, minutes_in
from skyiac.targets.slurm.settings import Settings

_CPUS, _CPUS_FOR_A_GPU = 2, 4
_PART_OF_A_GPU = re.compile(r"\dg\.\d+gb", re.IGNORECASE)


@dataclass(frozen=True)
class Fit:
    gpus: Accelerator | None
    gres: str | None
    cpus: int
    memory_mb: int | None
    """None uses the cluster's default, and 0 asks for all of a node's memory."""
    minutes: int | None
    """The time limit that was asked for, or else the partition's default."""


def mapped_partitions(settings: Settings) -> Sequence[str]:
    wanted, mapping = settings.query.request.accelerator, settings.values.gpu_partition_map
    return next((names for model, names in mapping.items() if wanted and plain(model) == plain(wanted.name)), ())


def fit(settings: Settings, partition: Partition | None) -> Fit:
    """Returns what to ask Slurm for, or raises an InputError. With no partition, as offline, nothing is checked."""
    query, fields = settings.query, settings.query.request.fields
    wanted = query.request.accelerator
    written = settings.options.get("time")
    asked_minutes = minutes_in(str(written)) if written else fields.max_duration
    each = math.ceil(wanted.count) if wanted else 0
    nodes, kind, gpus = list(partition.nodes) if partition else [], None, wanted
    if partition:
        _check_limits(settings, partition, asked_minutes)
    if wanted and partition:
        kind, gpus, nodes = _with_gpus(settings, partition, wanted)
    elif wanted:
        is_untyped = mapped_partitions(settings) or wanted.is_by_memory or plain(wanted.name) == "GPU"
        kind = "" if is_untyped else wanted.name.lower()
    shares = (node.cpus * each // sum(gres.count for gres in node.gpus) if each else node.cpus for node in nodes)
    cpus, gigabytes = fields.cpus_and_gigabytes(max(1, min([_CPUS_FOR_A_GPU * each or _CPUS, *shares])))
    memory = math.ceil(gigabytes * 1024) if fields.memory else None
    if partition:
        _check_size(settings, "cpus", "CPUs", cpus, [node.cpus for node in nodes])
        _check_size(settings, "memory", "GB", gigabytes, [node.memory_mb / 1024 for node in nodes if node.cpus >= cpus])
    gres = ":".join(filter(None, ("gpu", kind, str(each)))) if wanted else None
    default_minutes = partition.default_minutes if partition and not written else None
    return Fit(gpus, gres, math.ceil(cpus), memory, asked_minutes or default_minutes)


def _check_size(settings: Settings, field: str, unit: str, amount: float, sizes: Sequence[float]) -> None:
    count = settings.query.task.spec.num_nodes
    if amount > (most := sorted(sizes)[-count]):
        where = f"{counted(count, 'node')} of {settings.partition}"
        message = f"asks for {amount:g} {unit}, but on {where} Slurm gives at most {most:.4g}. Lower it."
        raise InputError([settings.query.diagnostic(message, field)])


def _check_limits(settings: Settings, partition: Partition, minutes: int | None) -> None:
    query, errors = settings.query, list[Diagnostic]()
    if partition.facts.get("State") in ("INACTIVE", "DRAIN"):
        errors.append(query.diagnostic(f"{partition.name} takes no jobs now. Name another partition.", "infra"))
    if query.task.spec.num_nodes > partition.most_nodes:
        most = counted(partition.most_nodes, "node")
        message = f"{partition.name} gives a job at most {most}. Lower it, or name another partition."
        errors.append(query.task.source.diagnostic(message, "num_nodes"))
    if minutes and partition.most_minutes and minutes > partition.most_minutes:
        message = f"{partition.name} allows at most {partition.facts['MaxTime']}. Lower it, or name another partition."
        is_an_option = "time" in settings.options
        errors.append(
            settings.diagnostic(message, "sbatch_options", "time")
            if is_an_option
            else query.diagnostic(message, "max_duration")
        )
    if errors:
        raise InputError(errors)


def _with_gpus(
    settings: Settings, partition: Partition, wanted: Accelerator
) -> tuple[str, Accelerator, list[ComputeNode]]:
    there = [gres for node in partition.nodes for gres in node.gpus]
    takes_any = plain(wanted.name) == "GPU" or partition.name in mapped_partitions(settings)
    # The exact name comes first, then the shortest: A100 matches a100 before a100_80gb.
    meeting = sorted(
        (gres for gres in there if _meets(gres, wanted)),
        key=lambda gres: (plain(gres.kind) != plain(wanted.name), len(gres.kind)),
    )
    is_named = settings.query.request.location.zone is not None
    untyped = takes_any or (is_named and not wanted.is_by_memory and not any(gres.kind for gres in there))
    for gres in [*meeting, *([Gres("", 0, 0)] if untyped else [])]:
        nodes = [
            node
            for node in partition.nodes
            if sum(gpus.count for gpus in node.gpus if gres.kind in ("", gpus.kind)) >= wanted.count
        ]
        if len(nodes) >= settings.query.task.spec.num_nodes:
            return gres.kind, gres.gpu.as_asked_for(wanted) if gres.kind and wanted.is_by_memory else wanted, nodes
    most: dict[str, int] = {}
    for gres in there:
        most[gres.kind or "GPU"] = max(gres.count, most.get(gres.kind or "GPU", 0))
    has = ", ".join(f"{kind}:{count}" for kind, count in most.items()) or "no GPUs"
    advice = "" if meeting else did_you_mean(wanted.name, most)
    if not all(gres.kind for gres in there):
        advice = " Its GPUs have no type, so name the partition, or list it in config.slurm.gpu_partition_map."
    count = counted(settings.query.task.spec.num_nodes, "node")
    message = f"asks for {wanted} on {count}, but {partition.name} has {has}.{advice or ' Ask for what there is.'}"
    raise InputError([settings.query.diagnostic(message, "accelerators")])


def _meets(gres: Gres, wanted: Accelerator) -> bool:
    is_exact = plain(gres.kind) == plain(wanted.name)
    return bool(gres.kind) and (is_exact or (gres.gpu.meets(wanted) and not _PART_OF_A_GPU.search(gres.kind)))
