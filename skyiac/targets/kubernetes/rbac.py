"""The RBAC permissions that skyiac needs: checks them for a user, and grants them to a stack's controller."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skyiac.graph import GroupKey, Resource
from skyiac.names import CONTROLLER
from skyiac.targets.api.placement import Shared
from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.client import Api
from skyiac.targets.kubernetes.names import KUEUE, Address, Manifest

Permission = tuple[str, str, tuple[str, ...]]
"""An API group, a resource and verbs. docs/kubernetes.md lists the same permissions as a role."""

TO_MANAGE = ("create", "get", "list", "patch", "delete")
FOR_PODS: tuple[Permission, ...] = (
    ("", "pods", (*TO_MANAGE, "watch")),
    ("", "pods/exec", ("create", "get")),
    ("", "pods/log", ("get",)),
    ("", "events", ("list", "watch")),
    ("", "secrets", ("create", "delete")),
)
FOR_SERVICES: Permission = ("", "services", (*TO_MANAGE, "watch"))
FOR_CLAIMS: Permission = ("", "persistentvolumeclaims", (*TO_MANAGE, "watch"))
FOR_INGRESSES: Permission = ("networking.k8s.io", "ingresses", (*TO_MANAGE, "watch"))
FOR_A_CONTROLLER: tuple[Permission, ...] = (
    ("", "serviceaccounts", TO_MANAGE),
    *(("rbac.authorization.k8s.io", kind, TO_MANAGE) for kind in ("roles", "rolebindings")),
)
FOR_A_QUEUE: tuple[Permission, ...] = ((KUEUE, "workloads", ("list",)), (KUEUE, "localqueues", ("get",)))


def denied(api: Api, namespace: str | None, needs: Iterable[Permission]) -> list[str]:
    """Returns the permissions that the user lacks, as phrases such as "create, get pods/exec"."""

    def is_allowed(asked: tuple[str, str, str]) -> bool:
        group, resource, verb = asked
        name, _, part = resource.partition("/")
        attributes = {"namespace": namespace or "", "group": group, "resource": name, "subresource": part, "verb": verb}
        review = {"spec": {"resourceAttributes": attributes}}
        answer = api.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
        return bool(answer["status"]["allowed"])

    if is_allowed(("*", "*", "*")):
        return []
    asked = [(group, resource, verb) for group, resource, verbs in needs for verb in verbs]
    missing: dict[str, list[str]] = {}
    with ThreadPoolExecutor(6) as pool:
        for (_, resource, verb), allowed in zip(asked, pool.map(is_allowed, asked), strict=True):
            if not allowed:
                missing.setdefault(resource, []).append(verb)
    return [f"{', '.join(verbs)} {resource}" for resource, verbs in missing.items()]


def denial_message(missing: list[str], namespace: str | None) -> str:
    where = f"in namespace {namespace}" if namespace else "in this cluster"
    return f"{where} you may not {'; '.join(missing)}. Ask for the role in docs/kubernetes.md."


_RBAC = "rbac.authorization.k8s.io"
_READ = ("get", "list")
_TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
_QUEUE_RESOURCES = (
    "admissionchecks",
    "clusterqueues",
    "provisioningrequestconfigs",
    "resourceflavors",
    "workloadpriorityclasses",
)


def controller_identity(owner: str, resources: Sequence[Resource], *, has_queues: bool) -> list[Shared]:
    """Returns a service account and roles that let the controller manage pods in its own namespace.

    Returns nothing if the controller runs on another target, or under an account that the user named.
    """
    account = names.cluster_name(owner, CONTROLLER)
    pods = (resource for resource in resources if resource.type == names.POD)
    if not (
        pod := next(
            (resource for resource in pods if resource.inputs["spec"].get("serviceAccountName") == account), None
        )
    ):
        return []
    place, types, made = Address.of(pod), {resource.type for resource in resources}, []

    def add(kind: str, *, is_namespaced: bool = True, **body: object) -> None:
        metadata: Manifest = {"name": account, "labels": {names.OWNER: names.owner_mark(owner)}}
        metadata |= {"namespace": place.namespace} if is_namespaced else {}
        version = "v1" if kind == "ServiceAccount" else f"{_RBAC}/v1"
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, **body}
        made.append(names.resource_for(CONTROLLER, manifest, place.context))

    def allow(kind: str, needs: Sequence[Permission]) -> None:
        rules = [{"apiGroups": [group], "resources": [name], "verbs": list(verbs)} for group, name, verbs in needs]
        subject = {"kind": "ServiceAccount", "name": account, "namespace": place.namespace}
        add(kind, is_namespaced=kind == "Role", rules=rules)
        role = {"apiGroup": _RBAC, "kind": kind, "name": account}
        add(f"{kind}Binding", is_namespaced=kind == "Role", roleRef=role, subjects=[subject])

    needs = [*FOR_PODS, (KUEUE, "workloads", ("list",)), (KUEUE, "localqueues", _READ)]
    needs += [FOR_SERVICES] if names.SERVICE in types else []
    needs += [FOR_INGRESSES] if names.INGRESS in types else []
    needs += [FOR_CLAIMS] if any(map(_has_a_claim, resources)) else []
    # The controller observes every resource of the stack, including its own account and roles.
    needs += [("", "serviceaccounts", _READ), (_RBAC, "roles", _READ), (_RBAC, "rolebindings", _READ)]
    add("ServiceAccount")
    allow("Role", needs)
    wide: list[Permission] = [(KUEUE, name, _READ) for name in _QUEUE_RESOURCES if has_queues]
    wide += [("", "persistentvolumes", (*TO_MANAGE, "watch"))] if names.VOLUME in types else []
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
    """Writes a kubeconfig inside the controller's pod, with the stored context name and the pod's own token."""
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
