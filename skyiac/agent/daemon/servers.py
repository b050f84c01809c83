"""Jobs that are to run for ever: when one counts as ready or as dead, and when it is started again."""

from __future__ import annotations

import time

from ..protocol.wire import Message

LASTING_SECONDS = 60
"""A server that was ready for this long is not in a crash loop."""
MOST_QUICK_DEATHS = 5

NOT_STARTED: Message = {
    "server": None,  # its probe, which has no port if it is only to be restarted when it fails
    "restart": 0,
    "restarting": None,  # the time before which it is not started again
    "quick_deaths": 0,
    "preface": "",  # for its log
    "ready_at": None,
    "failing_since": None,
}


def _quick_deaths(job: Message) -> int:
    """With this one."""
    good_since = job["ready_at"] if job["server"]["port"] else job["since"]
    has_lasted = good_since and (job["failing_since"] or time.time()) - good_since >= LASTING_SECONDS
    return 0 if has_lasted else int(job["quick_deaths"]) + 1


def is_looping(job: Message) -> bool:
    return _quick_deaths(job) >= MOST_QUICK_DEATHS


def crash_loop(job: Message, detail: str) -> str:
    return f"it died {_quick_deaths(job)} times in a row without lasting a minute" + f" ({detail})" * bool(detail)


def on_death(job: Message, code: int | None, detail: str) -> Message:
    deaths = _quick_deaths(job)
    why = ", ".join(filter(None, (None if code is None else f"it ended with exit code {code}", detail)))
    return {
        "quick_deaths": deaths,
        "restarting": time.time() + 2**deaths // 2,
        "ready_at": None,
        "failing_since": None,
        "detail": f"restarting: {why}",
        "preface": f"skyiac: starting it again: {why}.\n",
    }


def once_stopped(job: Message) -> Message:
    if time.time() < job["restarting"]:
        return {}
    return {"restart": job["restart"] + 1, "restarting": None, "ended_ranks": [], "since": time.time(), "detail": ""}


def after_probe(job: Message, problem: str | None) -> Message:
    if problem is None:
        return {"ready_at": job["ready_at"] or time.time(), "failing_since": None}
    return {"failing_since": job["failing_since"] or time.time()} if job["ready_at"] else {}


def why_unhealthy(job: Message, problem: str | None) -> str | None:
    """Once it has been given all the time that its probe allows."""
    probe = job["server"]
    if problem and job["ready_at"] and time.time() - job["failing_since"] >= probe["failing_seconds"]:
        return f"its probe failed for {probe['failing_seconds']:g} s: {problem}"
    if problem and not job["ready_at"] and time.time() - job["since"] >= probe["starting_seconds"]:
        return f"it was not ready within initial_delay_seconds ({probe['starting_seconds']:g}): {problem}"
    return None
