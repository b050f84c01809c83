"""The identity of a stack's controller: an account that may manage pods in its own namespace, and nothing else."""

import json
from collections.abc import Sequence
from pathlib import Path

from skyiac.graph import GroupKey, Resource
from skyiac.names import CONTROLLER
from skyiac.targets.api.placement import Shared
from skyiac.targets.kubernetes import names, permissions
from skyiac.targets.kubernetes.names import KUEUE, Address, Manifest

_RBAC = "rbac.authorization.k8s.io"
_READ = ("get", "list")
_TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
_OF_A_QUEUE = (
    "admissionchecks",
    "clusterqueues",
    "provisioningrequestconfigs",
    "resourceflavors",
    "workloadpriorityclasses",
)


def identity(owner: str, resources: Sequence[Resource], *, has_queues: bool) -> list[Shared]:
    """Nothing if the controller is elsewhere, or has an account of the user's."""
    account = names.cluster_name(owner, CONTROLLER)
    pods = (one for one in resources if one.type == names.POD)
    if not (pod := next((one for one in pods if one.inputs["spec"].get("serviceAccountName") == account), None)):
        return []
    place, types, made = Address.of(pod), {one.type for one in resources}, []

    def add(kind: str, *, is_namespaced: bool = True, **body: object) -> None:
        metadata: Manifest = {"name": account, "labels": {names.OWNER: names.owner_mark(owner)}}
        metadata |= {"namespace": place.namespace} if is_namespaced else {}
        version = "v1" if kind == "ServiceAccount" else f"{_RBAC}/v1"
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, **body}
        made.append(names.resource_for(CONTROLLER, manifest, place.context))

    def allow(kind: str, needs: Sequence[permissions.Need]) -> None:
        rules = [{"apiGroups": [group], "resources": [name], "verbs": list(verbs)} for group, name, verbs in needs]
        subject = {"kind": "ServiceAccount", "name": account, "namespace": place.namespace}
        add(kind, is_namespaced=kind == "Role", rules=rules)
        role = {"apiGroup": _RBAC, "kind": kind, "name": account}
        add(f"{kind}Binding", is_namespaced=kind == "Role", roleRef=role, subjects=[subject])

    needs = [*permissions.FOR_PODS, (KUEUE, "workloads", ("list",)), (KUEUE, "localqueues", _READ)]
    needs += [permissions.FOR_SERVICES] * (names.SERVICE in types)
    needs += [permissions.FOR_INGRESSES] * (names.INGRESS in types)
    needs += [permissions.FOR_CLAIMS] * any(map(_has_a_claim, resources))
    # It observes all that the stack has, these too.
    needs += [("", "serviceaccounts", _READ), (_RBAC, "roles", _READ), (_RBAC, "rolebindings", _READ)]
    add("ServiceAccount")
    allow("Role", needs)
    wide: list[permissions.Need] = [(KUEUE, name, _READ) for name in _OF_A_QUEUE if has_queues]
    wide += [("", "persistentvolumes", (*permissions.TO_MANAGE, "watch"))] * (names.VOLUME in types)
    if wide:
        allow("ClusterRole", [*wide, (_RBAC, "clusterroles", _READ), (_RBAC, "clusterrolebindings", _READ)])
    summary = f"may make, enter and delete pods in namespace {place.namespace}"
    return [
        Shared(
            name=str(GroupKey("identity", "controller")), summary=summary, resources=tuple(made), goes_with=CONTROLLER
        )
    ]


def _has_a_claim(resource: Resource) -> bool:
    volumes = resource.inputs["spec"].get("volumes", ()) if resource.type == names.POD else ()
    return any("persistentVolumeClaim" in volume for volume in volumes)


def write_kubeconfig(path: Path, pod: Resource, host: str, port: str) -> None:
    """Inside the pod: the context that the state knows the cluster by, with the pod's own token."""
    place = Address.of(pod)
    server = f"https://{f'[{host}]' if ':' in host else host}:{port}"
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": place.context,
        "clusters": [
            {"name": "own", "cluster": {"server": server, "certificate-authority": f"{_TOKEN_FOLDER}/ca.crt"}}
        ],
        "users": [{"name": "own", "user": {"tokenFile": f"{_TOKEN_FOLDER}/token"}}],
        "contexts": [
            {"name": place.context, "context": {"cluster": "own", "user": "own", "namespace": place.namespace}}
        ],
    }
    path.write_text(json.dumps(config))
