"""A pod as the state remembers it."""

from typing import Any

from skyiac.graph import Deployed, Resource
from skyiac.targets.api.nodes import AgentLocation, Node
from skyiac.targets.kubernetes import names

# boot.sh lays these out.
SITE = AgentLocation(
    python="/.skyiac/start", folder="/.skyiac/agent", profile="/.skyiac/profile.sh", installer="/.skyiac/install"
)


def uid(pod: Deployed) -> str:
    return str(pod.outputs["metadata"]["uid"])


def cluster(pod: Resource) -> str:
    """From its name, which nobody can edit."""
    return str(pod.inputs["metadata"]["name"].rsplit("-", 2)[0])


def node(pod: Deployed, **facts: Any) -> Node:
    # A refresh cuts the inputs' lists down by position, which loses this one where a webhook has put another first.
    own = next(one for one in pod.outputs["spec"]["containers"] if one["name"] == names.CONTAINER)
    requests = own["resources"]["requests"]
    cpus, gpus = str(requests["cpu"]), sum(int(count) for name, count in requests.items() if name.endswith("/gpu"))
    return Node(
        resource=pod,
        rank=int(pod.inputs["metadata"]["name"].rpartition("-")[2]),
        id=uid(pod),
        cpus=float(cpus[:-1]) / 1000 if cpus.endswith("m") else float(cpus),
        gpus=list(map(str, range(gpus))),
        site=SITE,
        **{"address": "", **facts},
    )
