"""Which cluster this machine last saw a task's pods in. Many clusters' kubeconfigs use the same name for a context."""

import hashlib
from contextlib import suppress
from pathlib import Path

from skyiac import folders
from skyiac.agent.node.paths import read_json, write_json
from skyiac.graph import Deployed
from skyiac.targets.kubernetes import stored
from skyiac.targets.kubernetes.api import api_for
from skyiac.targets.kubernetes.names import Address
from skyiac.transport import UnreachableError


def check(pod: Deployed, *, is_there: bool) -> None:
    """Raises if the pod is missing only because its context now leads to another cluster."""
    context, file = Address.of(pod).context, folders.home() / "clusters" / stored.cluster(pod)
    settings, before = api_for(context).configuration, read_json(str(file), {})
    # A cluster's address may change, as through a tunnel, but its certificate authority does not.
    authority = Path(settings.ssl_ca_cert).read_bytes() if settings.ssl_ca_cert else settings.host.encode()
    now = {"pod": stored.uid(pod), "authority": hashlib.sha256(authority).hexdigest(), "server": settings.host}
    if is_there and now != before:
        with suppress(OSError):
            folders.ensure_home()
            file.parent.mkdir(exist_ok=True)
            write_json(str(file), now)
    elif before.get("pod") == now["pod"] and before["authority"] != now["authority"]:
        raise UnreachableError(
            f"The context {context} no longer leads to the cluster that has {pod.name}, which was at "
            f"{before['server']}. Set KUBECONFIG to the file for that cluster."
        )
