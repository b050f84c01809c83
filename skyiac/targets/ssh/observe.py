"""Observes a reservation's nodes on their hosts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.graph import Deployed
from skyiac.targets.api.nodes import Observation, Termination
from skyiac.targets.hosts.on_node.folder import Folder
from skyiac.targets.hosts.target import HostNode, agent_location, empty_node_command
from skyiac.targets.ssh.hosts import ask_each, rpc
from skyiac.targets.ssh.on_node.reservations import path_of
from skyiac.transport import UnreachableError


def look(outputs: Mapping[str, Any]) -> list[Mapping[str, Any] | None]:
    """Returns each rank's state, or None for an unreachable host, which is not lost and must not hide the others."""
    ranked = [{**node, "id": f"{outputs['claimId']}-{rank}"} for rank, node in enumerate(outputs["placed"])]
    answers = ask_each(
        ranked,
        lambda node: rpc(node["login"]).call("look", folder=node["folder"], node_id=node["id"], as_user=node["user"]),
    )
    errors = [answer for answer in answers if isinstance(answer, SkyiacError)]
    for error in (error for error in errors if len(errors) == len(answers) or not isinstance(error, UnreachableError)):
        raise error
    return [None if isinstance(answer, SkyiacError) else answer for answer in answers]


def observe(reservation: Deployed, *, offline: bool) -> Observation:
    seen = [None] * len(reservation.outputs["placed"]) if offline else look(reservation.outputs)
    return Observation([_node(reservation, rank, answer or {}) for rank, answer in enumerate(seen)])


def _node(reservation: Deployed, rank: int, seen: Mapping[str, Any]) -> HostNode:
    placed, node_id = reservation.outputs["placed"][rank], f"{reservation.outputs['claimId']}-{rank}"
    folder, host, state = Folder(Path(placed["folder"])), placed["login"]["host"], seen.get("state", "up")
    reservation_file = str(path_of(node_id))
    halts = {"stop": ["rm", "-f", reservation_file], "down": empty_node_command(folder, 'rm -f "$2"', reservation_file)}
    is_lost = state == "gone" and not seen["has_ended_itself"]
    return HostNode(
        resource=reservation,
        rank=rank,
        id=node_id,
        state=state,
        address=placed["login"].get("address", placed["address"]),
        cpus=placed["cpus"],
        gpus=list(map(str, range(int(placed["gpus"])))),
        agent_location=agent_location(folder, placed["python"], halts),
        termination=Termination("deleted", f"the folder of {reservation.name}-{rank} was deleted from {host}")
        if is_lost
        else None,
        rpc=rpc(placed["login"]),
        folder=folder,
        host=host,
    )
