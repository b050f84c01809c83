"""What a user must be allowed to do, and which of that the cluster denies."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from skyiac.targets.kubernetes.api import Api
from skyiac.targets.kubernetes.names import KUEUE

Need = tuple[str, str, tuple[str, ...]]
"""An API group, a resource and verbs. docs/kubernetes.md has the same as a role."""

TO_MANAGE = ("create", "get", "list", "patch", "delete")
FOR_PODS: tuple[Need, ...] = (
    ("", "pods", (*TO_MANAGE, "watch")),
    ("", "pods/exec", ("create", "get")),
    ("", "pods/log", ("get",)),
    ("", "events", ("list", "watch")),
    ("", "secrets", ("create", "delete")),
)
FOR_SERVICES: Need = ("", "services", (*TO_MANAGE, "watch"))
FOR_CLAIMS: Need = ("", "persistentvolumeclaims", (*TO_MANAGE, "watch"))
FOR_INGRESSES: Need = ("networking.k8s.io", "ingresses", (*TO_MANAGE, "watch"))
FOR_A_CONTROLLER: tuple[Need, ...] = (
    ("", "serviceaccounts", TO_MANAGE),
    *(("rbac.authorization.k8s.io", kind, TO_MANAGE) for kind in ("roles", "rolebindings")),
)
FOR_A_QUEUE: tuple[Need, ...] = ((KUEUE, "workloads", ("list",)), (KUEUE, "localqueues", ("get",)))


def denied(api: Api, namespace: str | None, needs: Iterable[Need]) -> list[str]:
    """As phrases: "create, get pods/exec"."""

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


def advice(missing: list[str], namespace: str | None) -> str:
    where = f"in namespace {namespace}" if namespace else "in this cluster"
    return f"{where} you may not {'; '.join(missing)}. Ask for the role in docs/kubernetes.md."
