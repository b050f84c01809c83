"""A node on a borrowed machine, as the rest of skyiac sees it."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from skyiac.agent.node.paths import NodeState
from skyiac.scratch import folder_until_exit
from skyiac.targets.api.nodes import AgentLocation, Node
from skyiac.targets.hosts.on_node.folder import Folder
from skyiac.targets.hosts.rpc import RpcClient

_EMPTY_THE_NODE = 'cd "$1" && chmod -R u+w . ; rm -rf "$1/home" "$1/mounts" "$1/bin" "$1/agent/settings.json"'

_collected: dict[str, NodeState] = {}
_collecting = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class HostNode(Node):
    """All of a task's nodes are one resource."""

    rpc: RpcClient
    folder: Folder
    host: str

    @property
    def name(self) -> str:
        return f"{self.resource.name}-{self.rank}"


def site_in(folder: Folder, python: str, halt_commands: Mapping[str, Sequence[str]]) -> AgentLocation:
    return AgentLocation(python, folder.agent.folder, str(folder.profile), str(folder.mount_root), halt_commands)


def emptying(folder: Folder, first: str = ":", *arguments: str) -> list[str]:
    """Leaves only the job records and logs. `first` is a line of shell, whose arguments start at $2."""
    return ["/bin/sh", "-c", f"{first}; {_EMPTY_THE_NODE}", "sh", str(folder.path), *arguments]


def collect(node: HostNode) -> NodeState | None:
    """What a node that has gone leaves cannot change, so that is fetched once."""
    with _collecting:
        if node.id in _collected:
            return _collected[node.id]
        folder = folder_until_exit()
        if not node.rpc.call("is_left", folder=str(node.folder.path), node_id=node.id):
            return None
        node.rpc.fetch(node.folder.agent.jobs, Path(folder))
        if node.state == "gone":
            _collected[node.id] = NodeState(folder)
        return NodeState(folder)
