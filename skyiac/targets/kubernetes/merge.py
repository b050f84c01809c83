"""Lays `pod_config` and `custom_metadata` over a manifest, by SkyPilot's rules."""

from typing import Any

from skyiac.targets.kubernetes.names import CONTAINER

_MERGED_BY = {
    **dict.fromkeys(
        ("containers", "initContainers", "ephemeralContainers", "volumes", "env", "resourceClaims", "claims"), "name"
    ),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
    "volumeDevices": "devicePath",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
_REPLACED = ("args", "command", "imagePullSecrets")
OUR_NAMES = (None, "ray-node", CONTAINER)
"""What a patch may call the task's own container."""


def patched(base: Any, patch: Any, key: str = "") -> Any:
    """Maps merge, scalars are replaced, and lists that have no key to merge by are appended to."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return {**base, **{name: patched(base.get(name), value, name) for name, value in patch.items()}}
    if not (isinstance(base, list) and isinstance(patch, list)) or key in _REPLACED:
        return patch
    items, identity = list(base), _MERGED_BY.get(key)
    for item in patch:
        if key == "containers" and item.get("name") in OUR_NAMES:
            item = {**item, "name": CONTAINER}  # noqa: PLW2901
        known = [one.get(identity) if isinstance(one, dict) else None for one in items]
        if isinstance(item, dict) and item.get(identity) is not None and item[identity] in known:
            at = known.index(item[identity])
            items[at] = patched(items[at], item)
        else:
            items.append(item)
    return items
