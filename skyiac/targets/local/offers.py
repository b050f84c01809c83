"""Checks that a request fits this machine, and assigns GPUs and addresses to the nodes."""

import math
import os
import shutil
import socket
import subprocess
from collections import Counter
from functools import cache
from pathlib import Path

from skyiac.names import counted, digest
from skyiac.spec.models.resources import DEFAULT_DISK_GB
from skyiac.spec.tree import Findings
from skyiac.targets.api.gpus import Gpu, counted_by_model, listed_in
from skyiac.targets.api.mounts import mounts_at
from skyiac.targets.api.placement import Offer, Placement, PlacementQuery
from skyiac.targets.hosts.on_node import probes
from skyiac.targets.hosts.on_node.probes import GPU_QUERY, memory_gb, own_python
from skyiac.targets.local.config import LocalConfig
from skyiac.targets.local.folder import NodeFolder, nodes_folder, stack_folder
from skyiac.targets.local.mounts import mount_support
from skyiac.targets.local.names import NODE_TYPE


def free_disk_gb(folder: Path) -> float:
    return shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free / 2**30


def visible_gpus() -> tuple[list[Gpu], str]:
    """Returns the GPUs that this shell may use, and an explanation to show if there are none."""
    if not (program := shutil.which("nvidia-smi")):
        return [], "nvidia-smi is not on the PATH"
    found, why = _listed(program, os.stat(program).st_mtime_ns, os.environ.get("CUDA_VISIBLE_DEVICES"))
    return list(found), why


@cache
def _listed(program: str, _version: int, visible: str | None) -> tuple[list[Gpu], str]:
    """Runs nvidia-smi. The result is cached, since that may take a second and every task of a stack needs it."""
    query = [program, *GPU_QUERY]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return [], f"nvidia-smi failed: {error}"
    if answer.returncode:
        return [], f"nvidia-smi failed: {(answer.stdout + answer.stderr).strip().partition(chr(10))[0]}"
    allowed = None if visible is None else [name.strip() for name in visible.split(",") if name.strip()]
    found = [
        gpu
        for gpu in listed_in(answer.stdout, memory_gb())
        if allowed is None or any(name == gpu.index or gpu.uuid.startswith(name) for name in allowed)
    ]
    return found, "nvidia-smi lists none" if allowed is None else f"CUDA_VISIBLE_DEVICES is '{visible}'"


def has_loopback_range() -> bool:
    """Whether all of 127.0.0.0/8 is usable, as on Linux. macOS answers only on 127.0.0.1."""
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.2", 0))
        except OSError:
            return False
    return True


MAX_LOCAL_NODES = 250


def offers(query: PlacementQuery, findings: Findings) -> list[Offer]:
    task = query.task
    if task.spec.num_nodes > MAX_LOCAL_NODES:
        findings.errors.append(task.source.diagnostic(f"local takes at most {MAX_LOCAL_NODES} nodes.", "num_nodes"))
        return []
    cpus = _cpus_and_memory(query, findings)
    gpus, accelerators = _gpus(query, findings)
    python = _python(query, findings)
    mounts = mounts_at(mount_support(query), query, findings)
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
    """Checks the request and returns each node's CPUs. Nothing is reserved; the count only limits concurrent jobs."""
    fields, nodes = query.request.fields, query.task.spec.num_nodes
    cpus, memory = fields.cpus_and_gigabytes()
    for key, wanted, there, slack, unit in (
        ("cpus", cpus, probes.cpus(), 1, "CPUs"),
        ("memory", memory, probes.memory_gb(), probes.MEMORY_SLACK, "GB"),
    ):
        if wanted > there * slack:
            message = f"asks for {wanted:g} {unit}, but this machine has {there:.0f}. Lower it, as with --{key} 1+."
            findings.errors.append(query.diagnostic(message, key))
        elif wanted * nodes > there * slack:
            message = f"the {nodes} nodes share this machine's {there:.0f} {unit}."
            findings.warnings.append(query.diagnostic(message, key))
    if fields.disk_size != DEFAULT_DISK_GB:
        message = f"is only a hint on local, which has {free_disk_gb(nodes_folder()):.0f} GB free."
        findings.warnings.append(query.diagnostic(message, "disk_size"))
    return cpus if fields.cpus and not fields.cpus.endswith("+") else probes.cpus()


def _gpus(query: PlacementQuery, findings: Findings) -> tuple[list[list[str]], dict[str, int | float] | None]:
    wanted, task = query.request.accelerator, query.task
    nodes = task.spec.num_nodes
    if wanted is None:
        return [[] for _ in range(nodes)], None
    present, why_none = visible_gpus()
    matching = [gpu for gpu in present if gpu.meets(wanted)]
    per_node = math.ceil(wanted.count)
    nodes_per_gpu = int(1 / wanted.count + 1e-9) if wanted.count < 1 else 1
    if len(matching) * nodes_per_gpu < per_node * nodes:
        there = counted_by_model(present)
        message = (
            f"asks for {wanted} on {counted(nodes, 'node')}, but this machine has {there or f'no GPU ({why_none})'}. "
            "Change it, as with --gpus NAME:COUNT or --gpus none."
        )
        findings.errors.append(query.diagnostic(message, "accelerators"))
        return [], None
    gpu_users = _gpu_users(query)
    # The least used GPUs come first. The sort is stable, so the same machine gives the same answer.
    order = sorted((gpu.index for gpu in matching), key=lambda index: gpu_users[index])
    given = [[order[(rank * per_node + n) % len(order)] for n in range(per_node)] for rank in range(nodes)]
    if shared := sorted({index for indices in given for index in indices if gpu_users[index]}):
        message = f"shares GPU {', '.join(shared)} with another task's nodes, and their jobs do not queue together."
        findings.warnings.append(query.diagnostic(message, "accelerators"))
    return given, matching[0].as_asked_for(wanted).as_json()


def _gpu_users(query: PlacementQuery) -> Counter[str]:
    """Counts the nodes of other tasks that use each GPU."""
    records = (NodeFolder(path).record() for path in nodes_folder().glob("*/*"))
    others = {record["folder"]: record["gpus"] for record in records if record}
    others |= {
        resource.inputs["folder"]: resource.inputs["gpus"] for resource in query.planned if resource.type == NODE_TYPE
    }
    own = stack_folder(query.owner) / query.task.name
    return Counter(index for folder, gpus in others.items() if Path(folder.rpartition("-")[0]) != own for index in gpus)


def _python(query: PlacementQuery, findings: Findings) -> str:
    local = query.task.config.section("local", LocalConfig)
    if not (local and local.python):
        return own_python()
    found = shutil.which(os.path.expanduser(local.python))
    if found is None:
        message = f"'{local.python}' is not a program here. Give the path of a Python, 3.8 or newer."
        findings.errors.append(query.task.source.diagnostic(message, "config", "local", "python"))
    return os.path.realpath(found or "")


def _addresses(query: PlacementQuery) -> list[str]:
    """Returns a loopback address for each rank, from a block that is derived from the stack and the task."""
    ranks = range(query.task.spec.num_nodes)
    if not has_loopback_range():
        return ["127.0.0.1" for _ in ranks]
    second, third = bytes.fromhex(digest([query.owner, query.task.name])[:4])
    return [f"127.{1 + second % 254}.{third}.{rank + 1}" for rank in ranks]
