"""What a pod that has ended left in its log and its termination message."""

import threading
import time

from skyiac.agent.container import mirror
from skyiac.agent.node.paths import NodeState
from skyiac.scratch import folder_until_exit
from skyiac.targets.api.nodes import Node
from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.api import RefusedError, api_for
from skyiac.targets.kubernetes.endings import container_state
from skyiac.targets.kubernetes.names import Address
from skyiac.transport import UnreachableError

_WINDING_DOWN_SECONDS = 20

_collected: dict[str, NodeState] = {}
_collecting = threading.Lock()


def collect(node: Node) -> NodeState | None:
    with _collecting:
        if node.id not in _collected and node.state == "gone" and (found := _read(node)):
            folder = folder_until_exit()
            mirror.restore(NodeState(folder), *found)
            _collected[node.id] = NodeState(folder)
        return _collected.get(node.id)


def _read(node: Node) -> tuple[bytes, str] | None:
    address = Address.of(node.resource)
    api = api_for(address.context)
    pod = api.get(address)
    if pod is None or pod["metadata"]["uid"] != node.id:
        return None
    log, deadline = b"", time.monotonic() + 2
    try:
        # Following ends when the container does, so a pod that is still going is read to its last line.
        query = {"container": names.CONTAINER, "follow": "true"}
        log = api.raw("GET", f"{address.path}/log", timeouts=_WINDING_DOWN_SECONDS, **query)
        deadline = time.monotonic() + 2
    except (RefusedError, UnreachableError):  # the log went with the node, but the message is the API server's
        pass
    while "running" in container_state(pod) and time.monotonic() < deadline and (now := api.get(address)):
        pod = now
        time.sleep(0.1)
    return log, container_state(pod).get("terminated", {}).get("message", "")
