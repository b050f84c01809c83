"""Asks for an allocation, and gives it back."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from skyiac.agent.node.waiting import backoff
from skyiac.spec.registry_login import REGISTRY_VARIABLES
from skyiac.targets.hosts.rpc import code_for
from skyiac.targets.slurm.cluster import MODULE, rpc

Properties = Mapping[str, Any]


def pull(inputs: Properties, variables: Mapping[str, str]) -> None:
    """By the client, which has the registry's password."""
    if inputs.get("puller"):
        login = [variables.get(name, "") for name in REGISTRY_VARIABLES[1:]]
        where = {"workdir": inputs["workdir"], "owner": inputs["owner"]}
        what = {"image": inputs["image"], "runtime": inputs["puller"], "login": login if login[-1] else []}
        rpc(inputs["login"]).call("pull", **where, **what)


def submit(inputs: Properties) -> dict[str, Any]:
    """Returns the outputs, as soon as the job is in the queue."""
    return {**inputs, **rpc(inputs["login"]).call("submit", code_for(MODULE), inputs=dict(inputs))}


def release(properties: Properties) -> bool:
    """Whether there was anything."""
    where = {key: properties[key] for key in ("workdir", "owner", "task")}
    clear = partial(rpc(properties["login"]).call, "clear", **where, as_user=properties.get("user"))
    first = answer = clear()
    for delay in backoff(0.5, 10):
        if not answer["ending"]:
            break
        time.sleep(delay)
        answer = clear()
    return bool(first["was_there"] or first["ending"])


def sweep(owner: str, going: Sequence[Properties], kept: Sequence[Properties]) -> list[str]:
    """Names the jobs that no state knew of."""
    recorded, found = {one.get("allocationId") for one in going}, []
    keep = {"keep": [one["task"] for one in kept], "images_kept": [one["image"] for one in kept if "image" in one]}
    for one in {str([one["login"], one["workdir"]]): one for one in going}.values():
        ended = rpc(one["login"]).call("sweep", b"", workdir=one["workdir"], owner=owner, **keep)
        found += [f"the Slurm job {order['jobName']}" for order in ended if order["allocationId"] not in recorded]
    return found
