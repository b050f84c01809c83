"""Whether a request fits this machine, and which of its GPUs and addresses the nodes get."""

import math
import os
import shutil
from collections import Counter
from pathlib import Path

from skyiac.names import counted, digest
from skyiac.spec.resources import DEFAULT_DISK_GB
from skyiac.spec.tree import Findings
from skyiac.targets.api.gpus import counted_by_model
from skyiac.targets.api.mounts import mounts_at
from skyiac.targets.api.placement import Offer, Placement, PlacementQuery
from skyiac.targets.hosts.on_node import abilities
from skyiac.targets.hosts.on_node.abilities import own_python
from skyiac.targets.local import machine
from skyiac.targets.local.config import LocalConfig
from skyiac.targets.local.folder import NodeFolder, nodes_folder, stack_folder
from skyiac.targets.local.names import NODE_TYPE
from skyiac.targets.local.site import site_for

MAX_LOCAL_NODES = 250


def offers(query: PlacementQuery, findings: Findings) -> list[Offer]:
    task = query.task
    if task.spec.num_nodes > MAX_LOCAL_NODES:
        findings.errors.append(task.source.says(f"local takes at most {MAX_LOCAL_NODES} nodes.", "num_nodes"))
        return []
    cpus = _cpus_and_memory(query, findings)
    gpus, accelerators = _gpus(query, findings)
    python = _python(query, findings)
    mounts = mounts_at(site_for(query), query, findings)
    if findings.errors:
        return []
    looked_up = {
        "folder": str(stack_folder(query.owner)),
        "addresses": _addresses(query),
        "python": python,
        "cpus": cpus,
        "gpus": gpus,
    }
    return [Offer(Placement(infra="local", accelerators=accelerators, node_hourly_usd=0), looked_up, mounts=mounts)]


def _cpus_and_memory(query: PlacementQuery, findings: Findings) -> float:
    """Nothing is reserved. The CPU count sets how many jobs run side by side."""
    fields, nodes = query.request.fields, query.task.spec.num_nodes
    cpus, memory = fields.cpus_and_gigabytes()
    for key, wanted, there, slack, unit in (
        ("cpus", cpus, abilities.cpus(), 1, "CPUs"),
        ("memory", memory, abilities.memory_gb(), abilities.MEMORY_SLACK, "GB"),
    ):
        if wanted > there * slack:
            message = f"asks for {wanted:g} {unit}, but this machine has {there:.0f}. Lower it, as with --{key} 1+."
            findings.errors.append(query.says(message, key))
        elif wanted * nodes > there * slack:
            message = f"the {nodes} nodes share this machine's {there:.0f} {unit}."
            findings.warnings.append(query.says(message, key))
    if fields.disk_size != DEFAULT_DISK_GB:
        message = f"is only a hint on local, which has {machine.free_disk_gb(nodes_folder()):.0f} GB free."
        findings.warnings.append(query.says(message, "disk_size"))
    return cpus if fields.cpus and not fields.cpus.endswith("+") else abilities.cpus()


def _gpus(query: PlacementQuery, findings: Findings) -> tuple[list[list[str]], dict[str, int | float] | None]:
    wanted, task = query.request.accelerator, query.task
    nodes = task.spec.num_nodes
    if wanted is None:
        return [[] for _ in range(nodes)], None
    present, why_none = machine.gpus()
    matching = [gpu for gpu in present if gpu.meets(wanted)]
    per_node = math.ceil(wanted.count)
    nodes_per_gpu = int(1 / wanted.count + 1e-9) if wanted.count < 1 else 1
    if len(matching) * nodes_per_gpu < per_node * nodes:
        there = counted_by_model(present)
        message = (
            f"asks for {wanted} on {counted(nodes, 'node')}, but this machine has {there or f'no GPU ({why_none})'}. "
            "Change it, as with --gpus NAME:COUNT or --gpus none."
        )
        findings.errors.append(query.says(message, "accelerators"))
        return [], None
    claims = _claims(query)
    # Free ones first; the sort is stable, so the same machine gives the same answer.
    order = sorted((gpu.index for gpu in matching), key=lambda index: claims[index])
    given = [[order[(rank * per_node + n) % len(order)] for n in range(per_node)] for rank in range(nodes)]
    if shared := sorted({index for indices in given for index in indices if claims[index]}):
        message = f"shares GPU {', '.join(shared)} with another task's nodes, and their jobs do not queue together."
        findings.warnings.append(query.says(message, "accelerators"))
    return given, matching[0].as_asked_for(wanted).as_json()


def _claims(query: PlacementQuery) -> Counter[str]:
    """How many other nodes have each GPU."""
    records = (NodeFolder(path).record() for path in nodes_folder().glob("*/*"))
    others = {record["folder"]: record["gpus"] for record in records if record}
    others |= {one.inputs["folder"]: one.inputs["gpus"] for one in query.planned if one.type == NODE_TYPE}
    own = stack_folder(query.owner) / query.task.name
    return Counter(index for folder, gpus in others.items() if Path(folder.rpartition("-")[0]) != own for index in gpus)


def _python(query: PlacementQuery, findings: Findings) -> str:
    local = query.task.config.section("local", LocalConfig)
    if not (local and local.python):
        return own_python()
    found = shutil.which(os.path.expanduser(local.python))
    if found is None:
        message = f"'{local.python}' is not a program here. Give the path of a Python, 3.8 or newer."
        findings.errors.append(query.task.source.says(message, "config", "local", "python"))
    return os.path.realpath(found or "")


def _addresses(query: PlacementQuery) -> list[str]:
    """A block of loopback addresses for each cluster, so that ranks can tell each other apart."""
    ranks = range(query.task.spec.num_nodes)
    if not machine.has_loopback_range():
        return ["127.0.0.1" for _ in ranks]
    second, third = bytes.fromhex(digest([query.owner, query.task.name])[:4])
    return [f"127.{1 + second % 254}.{third}.{rank + 1}" for rank in ranks]
