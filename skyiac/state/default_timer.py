"""The idle timer of a task that has no `autostop` of its own."""

from skyiac.spec.idle import IDLE_MINUTES, idle_event
from skyiac.spec.idle import IdleDefault as IdleDefault
from skyiac.state.entries import AutostopRule


def default_timer(allowed: IdleDefault, *, can_stop: bool) -> AutostopRule | None:
    event = idle_event(allowed, can_stop=can_stop)
    return AutostopRule(idle_minutes=IDLE_MINUTES, down=event == "down", is_default=True) if event else None
