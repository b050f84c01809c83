"""The Secrets for a deferred job and for a registry login. They bypass Pulumi, whose state must contain no secret."""

import base64
import json
from collections.abc import Mapping, Sequence

from skyiac.graph import Resource
from skyiac.targets.api.nodes import Node
from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.client import api_for
from skyiac.targets.kubernetes.names import Address


def leave_deferred_job(nodes: Sequence[Node], agent: bytes, job: bytes) -> None:
    head = Address.of(nodes[0].resource)
    owner = {"apiVersion": "v1", "kind": "Pod", "name": head.name, "uid": nodes[0].id}  # The pod owns the Secret.
    _put(nodes[0].resource, names.deferred_job_secret(head.name), "Opaque", {"agent": agent, "parcel": job}, [owner])
    # Any change to a pod makes its kubelet read the Secret now, and not in a minute. The head is annotated last, since
    # its annotation says that the job is in place.
    for node in reversed(nodes):
        api_for(head.context).patch_metadata(Address.of(node.resource), annotations={names.HAS_DEFERRED_JOB: "waiting"})


def withdraw_deferred_job(nodes: Sequence[Node]) -> None:
    head = Address.of(nodes[0].resource)
    api_for(head.context).delete(head.beside("Secret", names.deferred_job_secret(head.name)))
    for node in reversed(nodes):
        api_for(head.context).patch_metadata(Address.of(node.resource), annotations={names.HAS_DEFERRED_JOB: None})


def uses_pull_secret(pod: Resource) -> bool:
    return {"name": names.pull_secret(names.cluster_of(pod))} in pod.inputs["spec"].get("imagePullSecrets", ())


def put_pull_secret(pod: Resource, variables: Mapping[str, str]) -> None:
    from skyiac.spec.scripts import REGISTRY_VARIABLES

    server, user, password = (variables.get(name, "") for name in REGISTRY_VARIABLES)
    if password:
        login = {"auths": {server: {"auth": base64.b64encode(f"{user}:{password}".encode()).decode()}}}
        data = {".dockerconfigjson": json.dumps(login).encode()}
        _put(pod, names.pull_secret(names.cluster_of(pod)), "kubernetes.io/dockerconfigjson", data, [])


def _put(pod: Resource, name: str, kind: str, data: Mapping[str, bytes], owners: list[dict[str, str]]) -> None:
    """Replaces a Secret by deleting and creating it, so that the user needs no permission to read Secrets."""
    address = Address.of(pod).beside("Secret", name)
    labels = {
        key: value
        for key, value in pod.inputs["metadata"].get("labels", {}).items()
        if key in (names.OWNER, names.CLUSTER)
    }
    secret = {
        "metadata": {"name": name, "labels": labels, "ownerReferences": owners},
        "type": kind,
        "data": {key: base64.b64encode(value).decode() for key, value in data.items()},
    }
    api_for(address.context).delete(address)
    api_for(address.context).call("POST", address.collection, secret)
