"""Reserves and releases hosts for all of a task's nodes at once."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.targets.hosts.login import Login
from skyiac.targets.ssh.hosts import Entry, Host, Need, ask_each, describe_hosts, rpc, why_no_capacity, with_capacity
from skyiac.targets.ssh.names import NO_CAPACITY

Properties = Mapping[str, Any]

_reserving = threading.Lock()
"""A process has one RPC server on each host, so the host's own lock does not exclude the process's other threads."""


@contextmanager
def _locked(hosts: Sequence[Host]) -> Iterator[list[Host]]:
    """Locks the hosts and yields fresh descriptions. All clients lock in the same order, so none can deadlock."""
    locked: dict[str, Host] = {}
    with _reserving:
        try:
            for host in sorted(hosts, key=lambda host: host.machine):
                locked[host.machine] = Host(host.entry, **rpc(host.entry).call("lock"))
            yield [locked[host.machine] for host in hosts]
        finally:
            for host in locked.values():
                with suppress(SkyiacError):  # The lock has then ended with the connection.
                    rpc(host.entry).call("unlock")


def reserve(inputs: Properties) -> dict[str, Any]:
    """Reserves hosts, creates the nodes and returns the resource's outputs. A failure leaves nothing reserved."""
    release(inputs)  # An interrupted run may have left nodes behind.
    need, count, reservation_id = Need.stored(inputs), int(inputs["nodes"]), os.urandom(6).hex()
    answering, failures = describe_hosts(inputs["hosts"])
    try:
        with _locked([host for host in answering if not host.unmet_field(need)]) as hosts:
            if why := why_no_capacity(hosts, need, count):
                absent = (str(error).partition(". ")[0] for error in failures)
                raise SkyiacError(f"{NO_CAPACITY}{'; '.join([why, *absent])}.")
            chosen = with_capacity(hosts, need)[:count]
            placed = [_create_node(host, inputs, rank, f"{reservation_id}-{rank}") for rank, host in enumerate(chosen)]
    except SkyiacError:
        release(inputs)
        raise
    return {**inputs, "claimId": reservation_id, "placed": placed}


def _create_node(host: Host, inputs: Properties, rank: int, node_id: str) -> dict[str, Any]:
    need = Need.stored(inputs)
    gpus, stack = host.gpus_for(need), inputs["owner"].rpartition("-")[0]
    reserved = {"gpus": [gpu.uuid for gpu in gpus], "cpus": need.cpus, "memoryGb": need.memory_gb}
    made = rpc(host.entry).call(
        "create_node",
        owner=inputs["owner"],
        task=inputs["task"],
        rank=rank,
        node_id=node_id,
        reservation=reserved | {"isWhole": need.is_whole, "by": f"{host.user} for {stack}/{inputs['task']}"},
        gpus=[gpu.index for gpu in gpus],
        allow_sudo=inputs["allowSudo"],
    )
    facts = {"address": host.address, "cpus": need.cpus or host.cpus, "gpus": len(gpus)}
    return {**made, **facts, "login": dict(host.entry)}


def reserve_again(outputs: Properties, ranks: Sequence[int]) -> None:
    """Restarts stopped nodes on the hosts that have their files. The nodes may get different GPUs."""
    need = Need.stored(outputs)
    answering, failures = describe_hosts([outputs["placed"][rank]["login"] for rank in ranks])
    if failures:
        raise failures[0]
    with _locked(answering) as hosts:
        if why := why_no_capacity(hosts, need, len(ranks)):
            raise SkyiacError(
                f"The nodes cannot start: {why}. Try later, or destroy the stack to start anew elsewhere."
            )
        for rank, host in zip(ranks, hosts, strict=True):
            _create_node(host, outputs, rank, f"{outputs['claimId']}-{rank}")


def release(properties: Properties) -> bool:
    """Deletes a task's nodes, and returns whether it had any. Only a host that is known to have a node must answer."""
    placed = properties.get("placed", ())
    users = {node["login"]["host"]: node["user"] for node in placed}

    def clear(entry: Entry) -> Any:
        task = {"owner": properties["owner"], "only": properties["task"]}
        return rpc(entry).call("clear", **task, as_user=users.get(entry["host"]))

    answers = ask_each([node["login"] for node in placed] or properties["hosts"], clear)
    for error in (answer for answer in answers if placed and isinstance(answer, SkyiacError)):
        advice = "If the host has gone for good, `skyiac destroy --forget` drops the stack."
        raise SkyiacError(f"{error}\nIts claim stays, and its node may be running. {advice}") from error
    return any(answer and not isinstance(answer, SkyiacError) for answer in answers)


def update(state: Properties, inputs: Properties) -> dict[str, Any]:
    """Updates the logins and the sudo setting. A node stays on its host even if that has left the pool."""
    by_name = {entry["host"]: entry for entry in inputs["hosts"]}
    placed = [{**node, "login": by_name.get(node["login"]["host"], node["login"])} for node in state["placed"]]
    for node in placed if inputs["allowSudo"] != state["allowSudo"] else ():
        rpc(node["login"]).call("set_sudo", folder=node["folder"], allow_sudo=inputs["allowSudo"])
    return {**state, **inputs, "placed": placed}


def collect_garbage(owner: str, known: Sequence[Properties], kept: Sequence[str]) -> list[str]:
    """Deletes the stack's nodes that are not kept, and returns those that the state did not know."""
    used = (node["login"] for properties in known for node in properties.get("placed", ()))
    entries = list(
        {
            Login.stored(entry): entry
            for entry in (*used, *(host for properties in known for host in properties["hosts"]))
        }.values()
    )
    answers = ask_each(entries, lambda entry: rpc(entry).call("clear", owner=owner, keep=list(kept)))
    recorded = {properties.get("claimId") for properties in known}
    return [
        f"{record['folder']} on {entry['host']}"
        for entry, records in zip(entries, answers, strict=True)
        for record in ([] if isinstance(records, SkyiacError) else records)
        if "nodeId" in record and record["nodeId"].partition("-")[0] not in recorded
    ]
