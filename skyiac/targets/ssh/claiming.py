"""Takes and releases hosts for all of a task's nodes at once."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.targets.hosts.login import Login
from skyiac.targets.ssh.hosts import Entry, Host, Need, ask_each, look_at, rpc, why_no_room, with_room
from skyiac.targets.ssh.names import NO_ROOM

Properties = Mapping[str, Any]

_one_task_at_a_time = threading.Lock()
"""A process has one steward on each host, so the host's own lock does not keep its threads apart."""


@contextmanager
def _locked(hosts: Sequence[Host]) -> Iterator[list[Host]]:
    """Everyone locks in the same order, so of two who want the same hosts just one gets them."""
    locked: dict[str, Host] = {}
    with _one_task_at_a_time:
        try:
            for host in sorted(hosts, key=lambda one: one.machine):
                locked[host.machine] = Host(host.entry, **rpc(host.entry).call("lock"))
            yield [locked[host.machine] for host in hosts]
        finally:
            for host in locked.values():
                with suppress(SkyiacError):  # the lock has then ended with the connection
                    rpc(host.entry).call("unlock")


def claim(inputs: Properties) -> dict[str, Any]:
    """Returns the outputs. If it fails, nothing is left claimed."""
    release(inputs)  # what an interrupted run has left
    need, count, claim_id = Need.stored(inputs), int(inputs["nodes"]), os.urandom(6).hex()
    answering, failures = look_at(inputs["hosts"])
    try:
        with _locked([host for host in answering if not host.lack(need)]) as hosts:
            if why := why_no_room(hosts, need, count):
                absent = (str(error).partition(". ")[0] for error in failures)
                raise SkyiacError(f"{NO_ROOM}{'; '.join([why, *absent])}.")
            chosen = with_room(hosts, need)[:count]
            placed = [_take(host, inputs, rank, f"{claim_id}-{rank}") for rank, host in enumerate(chosen)]
    except SkyiacError:
        release(inputs)
        raise
    return {**inputs, "claimId": claim_id, "placed": placed}


def _take(host: Host, inputs: Properties, rank: int, node_id: str) -> dict[str, Any]:
    need = Need.stored(inputs)
    gpus, stack = host.gpus_for(need), inputs["owner"].rpartition("-")[0]
    claimed = {"gpus": [gpu.uuid for gpu in gpus], "cpus": need.cpus, "memoryGb": need.memory_gb}
    made = rpc(host.entry).call(
        "take",
        owner=inputs["owner"],
        task=inputs["task"],
        rank=rank,
        node_id=node_id,
        claim=claimed | {"isWhole": need.is_whole, "by": f"{host.user} for {stack}/{inputs['task']}"},
        gpus=[gpu.index for gpu in gpus],
        allow_sudo=inputs["allowSudo"],
    )
    facts = {"address": host.address, "cpus": need.cpus or host.cpus, "gpus": len(gpus)}
    return {**made, **facts, "login": dict(host.entry)}


def claim_again(outputs: Properties, ranks: Sequence[int]) -> None:
    """For stopped nodes, whose files are on their hosts. They may get other GPUs."""
    need = Need.stored(outputs)
    answering, failures = look_at([outputs["placed"][rank]["login"] for rank in ranks])
    if failures:
        raise failures[0]
    with _locked(answering) as hosts:
        if why := why_no_room(hosts, need, len(ranks)):
            raise SkyiacError(
                f"The nodes cannot start: {why}. Try later, or destroy the stack to start anew elsewhere."
            )
        for rank, host in zip(ranks, hosts, strict=True):
            _take(host, outputs, rank, f"{outputs['claimId']}-{rank}")


def release(properties: Properties) -> bool:
    """Whether there was anything. Only a host that is known to have a node must answer."""
    placed = properties.get("placed", ())
    users = {one["login"]["host"]: one["user"] for one in placed}

    def clear(entry: Entry) -> Any:
        task = {"owner": properties["owner"], "only": properties["task"]}
        return rpc(entry).call("clear", **task, as_user=users.get(entry["host"]))

    answers = ask_each([one["login"] for one in placed] or properties["hosts"], clear)
    for error in (one for one in answers if placed and isinstance(one, SkyiacError)):
        advice = "If the host has gone for good, `skyiac destroy --forget` drops the stack."
        raise SkyiacError(f"{error}\nIts claim stays, and its node may be running. {advice}") from error
    return any(one and not isinstance(one, SkyiacError) for one in answers)


def update(state: Properties, inputs: Properties) -> dict[str, Any]:
    """A node stays on its host even if that has left the pool."""
    by_name = {entry["host"]: entry for entry in inputs["hosts"]}
    placed = [{**one, "login": by_name.get(one["login"]["host"], one["login"])} for one in state["placed"]]
    for one in placed if inputs["allowSudo"] != state["allowSudo"] else ():
        rpc(one["login"]).call("permit", folder=one["folder"], allow_sudo=inputs["allowSudo"])
    return {**state, **inputs, "placed": placed}


def sweep(owner: str, known: Sequence[Properties], kept: Sequence[str]) -> list[str]:
    """Names the nodes that no state knew of."""
    used = (node["login"] for one in known for node in one.get("placed", ()))
    entries = list(
        {Login.stored(one): one for one in (*used, *(host for one in known for host in one["hosts"]))}.values()
    )
    answers = ask_each(entries, lambda entry: rpc(entry).call("clear", owner=owner, keep=list(kept)))
    recorded = {one.get("claimId") for one in known}
    return [
        f"{record['folder']} on {entry['host']}"
        for entry, records in zip(entries, answers, strict=True)
        for record in ([] if isinstance(records, SkyiacError) else records)
        if "nodeId" in record and record["nodeId"].partition("-")[0] not in recorded
    ]
