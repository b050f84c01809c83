"""The timer of a task that has no `autostop` of its own."""

from typing import Literal

from skyiac.state.entries import AutostopRule

IDLE_MINUTES = 60

IdleDefault = Literal["off", "stop", "stop_or_delete"]
"""What skyiac may do to a task's idle nodes without being asked."""


def default_timer(allowed: IdleDefault, *, can_stop: bool) -> AutostopRule | None:
    """Stops the nodes. Nodes that cannot stop are deleted if that is allowed, and otherwise get no timer."""
    if allowed == "off" or (allowed == "stop" and not can_stop):
        return None
    return AutostopRule(idle_minutes=IDLE_MINUTES, down=not can_stop, is_default=True)
