"""Checks `pod_config` and `custom_metadata` for what the merge relies on. The API server judges the rest."""

from skyiac.spec.tree import Findings, Node
from skyiac.targets.kubernetes.merge import OUR_NAMES
from skyiac.targets.kubernetes.settings import about

_MUST_BE: dict[type, str] = {
    list: "must be a list. Start each entry with '- '.",
    dict: "must be a map of 'key: value' lines.",
}
_POD_SHAPES: dict[tuple[str, ...], type] = {
    ("spec", "volumes"): list,
    ("spec", "tolerations"): list,
    ("spec", "nodeSelector"): dict,
    ("spec", "affinity"): dict,
}
_CONTAINER_SHAPES: dict[tuple[str, ...], type] = {
    ("env",): list,
    ("volumeMounts",): list,
    ("resources",): dict,
    ("resources", "requests"): dict,
}


def check_patches(scope: Node, findings: Findings) -> None:
    def error(message: str, *path: str | int) -> None:
        findings.errors.append(about(scope, message, *path))

    for path in (("custom_metadata",), ("pod_config", "metadata")):
        for key in ("labels", "annotations"):
            found = scope.get(*path, key)
            if found and not (found.is_map and all(child.is_scalar for child in found.fields.values())):
                error(_MUST_BE[dict], *path, key)
        if scope.get(*path, "name") or scope.get(*path, "generateName"):
            error("cannot give a name, which follows from the stack and the task. Remove it.", *path, "name")
        if scope.get(*path, "namespace"):
            error("is not read here. Move it to config.kubernetes.namespace.", *path, "namespace")
    pod = scope.get("pod_config") or Node({}, "")
    for key, child in pod.fields.items():
        if key not in ("metadata", "spec", "apiVersion", "kind"):
            error("is not a part of a pod. Put it under 'spec' or 'metadata'.", "pod_config", key)
        elif key in ("metadata", "spec") and child.value is not None and not child.is_map:
            error(_MUST_BE[dict], "pod_config", key)
    if (policy := pod.get("spec", "restartPolicy")) and policy.value != "Never":
        error("must be Never, or a node could not end itself. Remove it.", "pod_config", "spec", "restartPolicy")
    if wrong := _misshapen(pod, _POD_SHAPES):
        error(wrong[1], "pod_config", *wrong[0])
    containers, where = pod.get("spec", "containers"), ("pod_config", "spec", "containers")
    if containers and not (isinstance(containers.value, list) and all(item.is_map for item in containers.items)):
        error("must be a list of containers. Start each with '- '.", *where)
    for number, container in enumerate(containers.items if containers else ()):
        name = container.get("name")
        if name and name.value not in OUR_NAMES:
            message = (
                "adds a container that autodown cannot end. Make it one of 'initContainers', with "
                "`restartPolicy: Always`. To change the task's own container, leave the name out."
            )
            findings.warnings.append(about(scope, message, *where, number))
        elif wrong := _misshapen(container, _CONTAINER_SHAPES):
            error(wrong[1], *where, number, *wrong[0])
        elif container.get("command") or container.get("args"):
            error("cannot replace the command, which starts skyiac's agent. Put yours under 'run'.", *where, number)
    terms = ("spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    if pod.get(*terms):
        message = (
            "is an alternative to the term that picks the GPU, if there is one. To require both, use nodeSelector."
        )
        findings.warnings.append(about(scope, message, "pod_config", *terms[:3]))


def _misshapen(node: Node, shapes: dict[tuple[str, ...], type]) -> tuple[tuple[str, ...], str] | None:
    """A value of another shape would replace what skyiac puts there, where it should add to it."""
    for path, shape in shapes.items():
        if (found := node.get(*path)) and not isinstance(found.value, shape):
            return path, _MUST_BE[shape]
    return None
