"""An allocation's nodes: why they wait, where they run, or what has ended them."""

import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.graph import Deployed
from skyiac.targets.api.nodes import Cause, Observation, Termination, Wait
from skyiac.targets.hosts.nodes import HostNode, emptying, site_in
from skyiac.targets.slurm.cluster import rpc
from skyiac.targets.slurm.on_node.layout import TIME_IS_UP, Allocation
from skyiac.targets.slurm.on_node.scheduler import ENDED, NOT_ANSWERING
from skyiac.transport import UnreachableError

Seen = Mapping[str, Any]

_UNLESS_TIME_IS_UP = f'[ ! -e "$1/../{TIME_IS_UP}" ] || exit'
"""The limit may be the partition's own, which is no wish to have the node's files deleted."""
_REASONS = {
    "Resources": "its nodes are busy",
    "Priority": "other jobs come first",
    "BeginTime": "its time to begin has not come",
    "JobHeldUser": "you hold it",
    "JobHeldAdmin": "an administrator holds it",
    "PartitionDown": "the partition is down",
}
_TERMINAL = re.compile(
    r"PartitionTimeLimit|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed|DependencyNeverSatisfied"
    r"|MaxMemPerLimit|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+"
)
# By the job's state, by its reason while it is still completing, or by the last words that Slurm wrote to its log.
_ENDINGS: dict[str, tuple[Cause, str]] = {
    "TIMEOUT|DEADLINE|TimeLimit|DUE TO TIME LIMIT": ("time_limit", "reached its time limit"),
    "PREEMPTED|DUE TO PREEMPTION": ("preempted", "was preempted"),
    "NODE_FAIL|BOOT_FAIL|NodeDown|DUE TO NODE FAILURE": ("evicted", "lost a node, which failed"),
    "OUT_OF_MEMORY|OutOfMemory": ("out_of_memory", "ran out of memory. Raise resources.memory"),
    "CANCELLED": ("deleted", "was cancelled"),
}


def look(outputs: Seen) -> Seen:
    try:
        seen: Seen = rpc(outputs["login"]).call("look", outputs=dict(outputs))
    except SkyiacError as error:
        if NOT_ANSWERING in str(error):
            raise UnreachableError(str(error)) from error
        raise
    return seen


def is_over(seen: Seen) -> bool:
    return seen["job"]["state"] in (*ENDED, "COMPLETING")


def has_gone(rank: Seen) -> bool:
    return any(map(rank.get, ("is_lost", "is_halted", "leaving", "failed")))


def observe(allocation: Deployed, *, offline: bool) -> Observation:
    seen = None if offline else look(allocation.outputs)
    return Observation([_node(allocation, rank, seen) for rank in range(int(allocation.outputs["nodes"]))])


def _node(allocation: Deployed, rank: int, seen: Seen | None) -> HostNode:
    outputs, own = allocation.outputs, seen["ranks"][rank] if seen else {}
    folder, record = Allocation(outputs["folder"]).node(rank), own.get("record") or {}
    is_gone = seen is not None and (is_over(seen) or has_gone(own))
    wait = _wait(outputs, seen) if seen and not is_gone else None
    has_left_home = seen and is_gone and record and (seen["time_is_up"] or not own.get("is_halted"))
    return HostNode(
        resource=allocation,
        rank=rank,
        id=f"{outputs['allocationId']}-{rank}",
        state="gone" if is_gone else "pending" if wait else "up",
        address=record.get("address", ""),
        cpus=outputs["cpus"],
        gpus=list(map(str, range(int(outputs["gpus"])))),
        site=site_in(folder, record.get("python", ""), {"down": emptying(folder, _UNLESS_TIME_IS_UP)}),
        wait=wait,
        ending=_ending(outputs, own, seen) if seen and (is_gone or seen["time_is_up"]) else None,
        left_output=partial(rpc(outputs["login"]).output_of, str(folder.path)) if has_left_home else None,
        has_deferred_job=bool(seen and seen["has_parcel"]),
        since=None if is_gone else record.get("at"),
        rpc=rpc(outputs["login"]),
        folder=folder,
        host=record.get("host", ""),
    )


def _wait(outputs: Seen, seen: Seen) -> Wait | None:
    """A node is up only once all are."""
    job, name = seen["job"], f"Slurm job {outputs['jobId']}"
    if all(rank.get("record") for rank in seen["ranks"]):
        return None
    if job["state"] != "PENDING" or any(rank.get("has_begun") for rank in seen["ranks"]):
        return Wait("start", job["start"] or time.time(), f"{name} is starting")
    reason = job["reason"]
    if _TERMINAL.fullmatch(reason):
        advice = "Ask for less, or use another partition, account or QOS"
        return Wait(
            "scheduling",
            seen["submitted_at"],
            f"Slurm will never start job {outputs['jobId']}: {reason}. {advice}",
            True,
        )
    why = "" if reason == "None" else f": {reason}" + (f" ({_REASONS[reason]})" if reason in _REASONS else "")
    start = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["start"])) if job["start"] else None
    estimate = f"Slurm expects it to start by {start}" if start else "Slurm has no estimate yet"
    return Wait("scheduling", seen["submitted_at"], f"waiting in {outputs['partition']} as {name}{why}. {estimate}")


def _ending(outputs: Seen, own: Seen, seen: Seen) -> Termination | None:
    """None for a node that ended itself, as autodown has it do."""
    job, name, ranks = seen["job"], f"Slurm job {outputs['jobId']}", seen["ranks"]
    if own.get("is_lost"):
        return Termination("deleted", f"the folder of {name}, {outputs['folder']}, was deleted")
    if own["is_halted"] and not seen["time_is_up"]:
        return None
    # Scripts get SIGTERM when the keepers do, and the quickest may have ended a moment before one took note.
    at = min((rank["leaving"] - 1 for rank in ranks if rank["leaving"]), default=None)
    had_started = all(rank["record"] for rank in ranks)
    signs = ["TIMEOUT" * seen["time_is_up"], job["state"], job["reason"], *reversed(seen["log"].splitlines())]
    failure = next(filter(None, (rank["failed"] for rank in ranks)), None)
    for sign in () if failure else (one for one in signs if one.startswith(("slurmstepd", "[")) or " " not in one):
        for pattern, (cause, what) in _ENDINGS.items():
            if re.search(pattern, sign) and (had_started or job["state"] != "FAILED"):
                return Termination(cause, f"{name} {what}", at, had_started)
    if at and not failure:  # as in the grace time of a preemption
        return Termination("preempted", f"{name} was told to end", at, had_started)
    said = [line for line in seen["log"].splitlines() if line.strip() and not line.startswith(("srun:", "slurmstepd:"))]
    why = (
        (failure or "; ".join(said[-2:]) or seen["log"].strip().rpartition("\n")[2])
        .removeprefix("skyiac: ")
        .rstrip(".")
    )
    if failure or not had_started:
        unshared = (
            f"it wrote nothing to {outputs['folder']}. Name a folder that all nodes share as the cluster's workdir"
        )
        return Termination("failed_to_start", f"{name} could not start: {why or unshared}", had_started=False)
    return Termination("crashed", f"{name} ended" + f": {why}" * bool(why))
