"""Whether a job that has ended gets another attempt. It follows from the ledger alone, so all who ask agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal

from skyiac.names import counted
from skyiac.state.approval import ApprovedTask
from skyiac.state.entries import NEVER_ARRIVED, TIME_LIMIT, UNPLACED
from skyiac.state.history import Job

Mishap = Literal["unsent", "unplaced", "lost", "listed", "error", "time_limit"]

LASTING_SECONDS = 60
"""An attempt that ran this long is no part of a crash loop."""
MOST_QUICK_EXITS, MOST_QUICK_LOSSES = 5, 10
_LONGEST_DELAY_SECONDS = 60
_BEYOND_HELP = ("failed_to_start", "never_ready")
# A cloud ends a window a little early.
_WINDOW_MARGIN_SECONDS, _WINDOW_MARGIN_SHARE = 600, 0.1


@dataclass(frozen=True)
class Verdict:
    state: Literal["RECOVERING", "CRASH_LOOP", "BUDGET_SPENT"]
    reason: str
    not_before: float = 0


def verdict_on(last: Job, task: ApprovedTask, jobs: Sequence[Job]) -> Verdict | None:
    """None if the job's own status is the last word. `jobs` are all of the task's."""
    if last.cause == "crash_loop":
        return Verdict("CRASH_LOOP", last.detail)
    if (mishap := mishap_of(last, task, jobs)) is None:
        return None
    attempts = [job for job in jobs if job.run == last.run]
    mishaps = [mishap_of(job, task, jobs) for job in attempts]
    what = f"job {last.id} {_in_words(last, mishap)}"
    if task.recovery and mishap in ("error", "time_limit"):
        field, most = "max_restarts_on_errors", task.recovery.most_errors
        if mishap == "time_limit":
            field, most = "max_restarts_on_time_limit", task.recovery.most_time_limits
        if mishaps.count(mishap) > most:
            is_plain_failure = mishap == "error" and not most
            return None if is_plain_failure else Verdict("BUDGET_SPENT", f"{what}, and job_recovery.{field} is {most}")
        what += f" (restart {mishaps.count(mishap)} of {most})"
    placed = [(job, one) for job, one in zip(attempts, mishaps, strict=True) if one != "unplaced"]
    quick = [one for _, one in takewhile(lambda pair: _seconds_run(pair[0]) < LASTING_SECONDS, reversed(placed))]
    exits, losses = quick.count("listed"), quick.count("lost") + quick.count("unsent")
    if exits >= MOST_QUICK_EXITS or losses >= MOST_QUICK_LOSSES:
        return Verdict("CRASH_LOOP", f"{counted(len(quick), 'attempt')} in a row ended within a minute: {what}")
    # A script that fails at once would do so as fast as it is started. Making nodes takes time anyway.
    failures = exits + quick.count("error") if mishap in ("listed", "error") else 0
    return Verdict("RECOVERING", what, end_of(last) + min(2**failures // 2, _LONGEST_DELAY_SECONDS))


def mishap_of(job: Job, task: ApprovedTask, jobs: Sequence[Job]) -> Mishap | None:
    if job.is_active or job.cancelled_by or job.status == "SUCCEEDED" or job.created.job_kind != "run":
        return None
    if job.cause in (NEVER_ARRIVED, UNPLACED):
        return "unsent" if job.cause == NEVER_ARRIVED else "unplaced"
    if task.recovery is None or job.cause in _BEYOND_HELP:
        return None
    if job.status == "FAILED" and job.unsaved:  # another attempt might write over the only copy
        return None
    if job.status in ("FAILED", "FAILED_SETUP"):
        return "listed" if job.exit_code in task.recovery.exit_codes else "error"
    if job.cause == TIME_LIMIT or (job.status == "LOST" and _used_its_window(job, task, jobs)):
        return "time_limit"
    return "lost" if job.status == "LOST" or not job.has_started else None


def end_of(job: Job) -> float:
    """Or, where nobody saw that, when it was found to have ended."""
    return job.ended_at or job.recorded_at or job.created.at


def _seconds_run(job: Job) -> float:
    return end_of(job) - (job.started_at or job.created.at) if job.has_started else 0


def _used_its_window(job: Job, task: ApprovedTask, jobs: Sequence[Job]) -> bool:
    """Nodes that a cloud ends on time look like any that were taken away, but for their age."""
    on_them = [one.started_at or one.created.at for one in jobs if one.created.head == job.created.head]
    limits = ((task.pin.most_minutes, min(on_them)), (task.max_minutes, job.started_at or job.created.at))
    return any(
        end_of(job) - since >= minutes * 60 - min(_WINDOW_MARGIN_SECONDS, minutes * 60 * _WINDOW_MARGIN_SHARE)
        for minutes, since in limits
        if minutes
    )


def _in_words(job: Job, mishap: Mishap) -> str:
    if mishap in ("listed", "error"):
        return "failed" if job.exit_code is None else f"failed with exit code {job.exit_code}"
    if mishap == "time_limit":
        return "reached its time limit"
    return f"{'was lost' if job.has_started else 'did not start'}{f' ({job.detail})' if job.detail else ''}"
