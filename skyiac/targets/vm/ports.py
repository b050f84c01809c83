"""Which of a task's ports a cloud keeps private, and which of the stack's other tasks its firewall lets in."""

from collections.abc import Mapping
from typing import Any

from skyiac.targets.api.placement import PlacementQuery


def _earlier(query: PlacementQuery, cloud: str) -> Mapping[str, Any]:
    """The blueprint of the nodes that are to stay, if they are on this cloud."""
    pin = query.staying
    return pin.instance_request if pin and pin.placement.infra == cloud else {}


def _decides_access(settings: Mapping[str, Any]) -> bool:
    """Whether the config itself says who may connect."""
    return bool(settings.get("source_ranges") or settings.get("security_group_name"))


def kept_open(query: PlacementQuery, cloud: str, settings: Mapping[str, Any]) -> tuple[str, ...]:
    """The ports that existing nodes have open though no config asked for it. They close with those nodes."""
    before = _earlier(query, cloud)
    if _decides_access(settings) or _decides_access(before.get("settings", {})):
        return ()
    opened = set(before.get("ports", ())) - set(before.get("private_ports", ()))
    return tuple(port for port in query.request.fields.ports or () if port in opened)


def private_ports(query: PlacementQuery, cloud: str, settings: Mapping[str, Any]) -> tuple[str, ...]:
    if _decides_access(settings):
        return ()
    kept = kept_open(query, cloud, settings)
    return tuple(port for port in query.request.fields.ports or () if port not in kept)


def peers(query: PlacementQuery, cloud: str, settings: Mapping[str, Any]) -> tuple[str, ...] | None:
    """The tasks that may connect. None if skyiac makes no rule for them, as for existing nodes that never had one."""
    if not query.request.fields.ports or settings.get("security_group_name"):
        return None
    before = _earlier(query, cloud)
    if before.get("ports") and "peers" not in before and not private_ports(query, cloud, settings):
        return None
    return tuple(sorted(query.peers))
