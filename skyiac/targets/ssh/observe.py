"""A claim's nodes, as their hosts have them now."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.graph import Deployed
from skyiac.targets.api.nodes import Observation, Termination
from skyiac.targets.hosts.nodes import HostNode, emptying, site_in
from skyiac.targets.hosts.on_node.folder import Folder
from skyiac.targets.ssh.hosts import ask_each, rpc
from skyiac.targets.ssh.on_node.claims import path_of
from skyiac.transport import UnreachableError


def look(outputs: Mapping[str, Any]) -> list[Mapping[str, Any] | None]:
    """By rank, with None for a host that is out of reach. That is not lost, and must not hide the others."""
    ranked = [{**one, "id": f"{outputs['claimId']}-{rank}"} for rank, one in enumerate(outputs["placed"])]
    answers = ask_each(
        ranked,
        lambda one: rpc(one["login"]).call("look", folder=one["folder"], node_id=one["id"], as_user=one["user"]),
    )
    errors = [one for one in answers if isinstance(one, SkyiacError)]
    for error in (one for one in errors if len(errors) == len(answers) or not isinstance(one, UnreachableError)):
        raise error
    return [None if isinstance(one, SkyiacError) else one for one in answers]


def observe(claim: Deployed, *, offline: bool) -> Observation:
    seen = [None] * len(claim.outputs["placed"]) if offline else look(claim.outputs)
    return Observation([_node(claim, rank, answer or {}) for rank, answer in enumerate(seen)])


def _node(claim: Deployed, rank: int, seen: Mapping[str, Any]) -> HostNode:
    placed, node_id = claim.outputs["placed"][rank], f"{claim.outputs['claimId']}-{rank}"
    folder, host, state = Folder(Path(placed["folder"])), placed["login"]["host"], seen.get("state", "up")
    claim_file = str(path_of(node_id))
    halts = {"stop": ["rm", "-f", claim_file], "down": emptying(folder, 'rm -f "$2"', claim_file)}
    is_lost = state == "gone" and not seen["has_ended_itself"]
    return HostNode(
        resource=claim,
        rank=rank,
        id=node_id,
        state=state,
        address=placed["login"].get("address", placed["address"]),
        cpus=placed["cpus"],
        gpus=list(map(str, range(int(placed["gpus"])))),
        site=site_in(folder, placed["python"], halts),
        ending=Termination("deleted", f"the folder of {claim.name}-{rank} was deleted from {host}")
        if is_lost
        else None,
        rpc=rpc(placed["login"]),
        folder=folder,
        host=host,
    )
