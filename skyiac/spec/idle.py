"""What skyiac may do to the idle nodes of a task that has no `autostop` of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from skyiac.spec.load import LoadedTask
    from skyiac.spec.resources import Request

IDLE_MINUTES = 60

IdleDefault = Literal["off", "stop", "stop_or_delete"]


def idle_default_of(task: LoadedTask) -> IdleDefault:
    """For a target that has a default timer. A task whose nodes go with its job needs none."""
    spec = task.spec
    if task.is_ephemeral or any(_names_autostop(task, request) for request in spec.resources.requests):
        return "off"
    return "stop" if spec.keep_nodes or not (spec.run or "").strip() else "stop_or_delete"


def _names_autostop(task: LoadedTask, request: Request) -> bool:
    """`autostop: false` and a null both read as None, so the source tells them apart."""
    resources = task.source.get("resources")
    if resources and (own := request.own_paths.get("autostop")):
        resources = resources.fields[str(own[0])].items[int(own[1])]
    return bool(request.fields.autostop or (resources and resources.get("autostop")))


def idle_event(allowed: IdleDefault, *, can_stop: bool) -> Literal["stop", "down"] | None:
    """Idle nodes stop. Those that cannot are deleted if that is allowed, and otherwise stay."""
    if allowed == "off":
        return None
    if can_stop:
        return "stop"
    return "down" if allowed == "stop_or_delete" else None
