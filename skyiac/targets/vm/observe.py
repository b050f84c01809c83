"""A task's machines as the cloud lists them, and why those that have gone did."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from skyiac.errors import SkyiacError
from skyiac.graph import Deployed
from skyiac.names import digest
from skyiac.targets.api.nodes import AgentLocation, Node, Observation, Termination, Wait
from skyiac.targets.vm import names
from skyiac.targets.vm.cloud import Access, Cloud, Instance
from skyiac.targets.vm.remains import termination_message
from skyiac.targets.vm.ssh import Login

_SITE = AgentLocation(
    python=f"{names.FOLDER}/start",
    folder=f"{names.FOLDER}/agent",
    profile=f"{names.FOLDER}/agent/profile",
    installer=f"{names.FOLDER}/install",
)
_STARTING_SECONDS = 90


@dataclass(frozen=True, kw_only=True)
class Machine(Node):
    access: Access
    login: Login
    instance: Instance | None
    peer_ssh_port: int
    """The port at `address` on which the task's other nodes reach this one's SSH server."""

    @property
    def timeouts(self) -> float:
        """Seconds to wait for SSH. One that has been up for long will not start to answer."""
        return max(5.0, float(self.access["sshSeconds"]) - (time.time() - (self.since or time.time())))


def observe(cloud: Cloud, resources: Sequence[Deployed], *, offline: bool) -> Observation:
    access = next((one.inputs for one in resources if names.is_access(one.type)), None)
    stored = [one for one in resources if one.type in cloud.node_types]
    if access is None or not stored:
        return Observation([])
    listed = [] if offline else _settled_instances(cloud, access)
    nodes = [
        _machine(cloud, access, resource, host, _instance_of(cloud, resource, listed), offline=offline)
        for resource in stored
        for host in range(int(access["hosts"]))
    ]
    if not offline and any(node.state != "up" for node in nodes):
        with suppress(SkyiacError):  # a bucket that cannot be read must not keep `destroy` from the other nodes
            words = termination_message(cloud.outcomes.objects(access, "")) if cloud.outcomes else {}
            nodes = [_with_termination(cloud, node, words.get(node.id)) for node in nodes]
    nodes.sort(key=lambda node: node.rank)
    endpoints = [f"{nodes[0].login.address}:{port}" for port in access["ports"]]
    return Observation(nodes, endpoints=endpoints, why_no_stop=access.get("whyNoStop") or None)


def _settled_instances(cloud: Cloud, access: Access) -> list[Instance]:
    """A start takes seconds, and a machine has no address until then."""
    deadline = time.monotonic() + _STARTING_SECONDS
    listed = cloud.instances(access)
    while any(one.state == "pending" for one in listed) and time.monotonic() < deadline:
        time.sleep(1)
        listed = cloud.instances(access)
    return listed


def is_recorded_as(cloud: Cloud, instance: Instance, resource: Deployed) -> bool:
    is_same = instance.id == cloud.id_of(resource.outputs, resource.id)
    return is_same and (instance.id is not None or instance.name == cloud.name_of(resource))


def _instance_of(cloud: Cloud, resource: Deployed, listed: Sequence[Instance]) -> Instance | None:
    return next((one for one in listed if is_recorded_as(cloud, one, resource)), None)


def _machine(
    cloud: Cloud, access: Access, resource: Deployed, host: int, instance: Instance | None, *, offline: bool
) -> Machine:
    rank = int(resource.name.rpartition("-")[2]) * int(access["hosts"]) + host
    node_id = cloud.id_of(resource.outputs, resource.id) or f"{digest([resource.id, resource.created])[:16]}-{host}"
    private, public = instance.addresses[host] if instance and instance.addresses[host:] else ("", "")
    seen = instance.state if instance else "up" if offline else "gone"
    state: Literal["pending", "up", "stopped", "gone"] = "stopped" if seen == "stopping" else seen
    name = f"{resource.name} (host {host})" if access["hosts"] > 1 else resource.name
    address = private if access["isPrivate"] else public
    public_port = (instance and instance.ssh_port) or cloud.ssh_port
    port, has_private_peers = cloud.ssh_port if access["isPrivate"] else public_port, cloud.peer_network == "private"
    return Machine(
        resource=resource,
        rank=rank,
        id=node_id,
        state=state,
        address=private if has_private_peers else public,
        cpus=float(access["cpus"]),
        gpus=list(map(str, range(int(access["gpus"])))),
        site=_SITE,
        wait=Wait("start", time.time(), "the cloud is starting or repairing it") if state == "pending" else None,
        since=instance.since if instance else None,
        outside_address=address,
        access=access,
        login=Login(access["owner"], name, node_id, access["user"], address, access["proxyCommand"], port),
        peer_ssh_port=cloud.ssh_port if has_private_peers else public_port,
        instance=instance,
    )


def _with_termination(cloud: Cloud, node: Machine, last: tuple[str, float] | None) -> Machine:
    if node.state in ("up", "pending"):
        return node
    word, at = last or (None, None)
    if word == "down" and node.instance and node.instance.state == "stopping":  # some clouds stop before they delete
        node = replace(node, state="gone")
    ending = None
    if word == "preempted" or (node.instance and node.instance.was_preempted):
        ending = Termination("preempted", "the cloud took the spot machine back", at)
    elif node.state == "gone" and word != "down":
        reason = "it was deleted outside skyiac, or the cloud's time limit for it was reached"
        if cloud.watchdog and not cloud.outcomes:
            reason = f"it was deleted by its timer or outside skyiac, and {cloud.name} keeps no record of its jobs"
        ending = Termination("deleted", reason, at)
    return replace(node, ending=ending, since=at or node.since)
