"""Decides when a job that should run for ever counts as ready or as dead, and when it is restarted."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..protocol.messages import JobRecord, Probe

LASTING_SECONDS = 60
"""A server that was ready for this long is not in a crash loop."""
MOST_QUICK_DEATHS = 5


def probe_of(job: JobRecord) -> Probe:
    assert job["server"], "the job is not a server"
    return job["server"]


def _quick_deaths(job: JobRecord) -> int:
    """Returns how many times in a row the server has died quickly, counting the current death."""
    good_since = job["ready_at"] if probe_of(job)["port"] else job["since"]
    has_lasted = good_since and (job["failing_since"] or time.time()) - good_since >= LASTING_SECONDS
    return 0 if has_lasted else job["quick_deaths"] + 1


def is_looping(job: JobRecord) -> bool:
    return _quick_deaths(job) >= MOST_QUICK_DEATHS


def crash_loop(job: JobRecord, detail: str) -> str:
    summary = f"it died {_quick_deaths(job)} times in a row without lasting a minute"
    return f"{summary} ({detail})" if detail else summary


def on_death(job: JobRecord, code: int | None, detail: str) -> JobRecord:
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


def once_stopped(job: JobRecord) -> JobRecord:
    if time.time() < (job["restarting"] or 0):
        return {}
    return {"restart": job["restart"] + 1, "restarting": None, "ended_ranks": [], "since": time.time(), "detail": ""}


def after_probe(job: JobRecord, problem: str | None) -> JobRecord:
    if problem is None:
        return {"ready_at": job["ready_at"] or time.time(), "failing_since": None}
    return {"failing_since": job["failing_since"] or time.time()} if job["ready_at"] else {}


def why_unhealthy(job: JobRecord, problem: str | None) -> str | None:
    """Returns why the server is unhealthy, but only after all the time that its probe allows has passed."""
    probe = probe_of(job)
    if (
        problem
        and job["ready_at"]
        and job["failing_since"]
        and time.time() - job["failing_since"] >= probe["failing_seconds"]
    ):
        return f"its probe failed for {probe['failing_seconds']:g} s: {problem}"
    if problem and not job["ready_at"] and time.time() - job["since"] >= probe["starting_seconds"]:
        return f"it was not ready within initial_delay_seconds ({probe['starting_seconds']:g}): {problem}"
    return None
