"""How far each task of an approval has got, as a pure function of the ledger and what was observed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from skyiac.errors import ExitCode
from skyiac.lifecycle.recovery import (
    LASTING_SECONDS,
    MOST_QUICK_EXITS,
    MOST_QUICK_LOSSES,
    describe_failure,
    end_of,
    failure_of,
    seconds_run,
)
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.lifecycle.workloads import needs_job, workload_named, workload_of
from skyiac.names import counted, first_few
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.history import Job
from skyiac.targets.registry import is_on_this_machine

State = Literal[
    "WAITING",
    "STARTING",
    "RUNNING",
    "READY",
    "RECOVERING",
    "SUCCEEDED",
    "ENDED",
    "FAILED",
    "CANCELLED",
    "LOST",
    "BLOCKED",
    "CRASH_LOOP",
    "BUDGET_SPENT",
    "NO_RESOURCES",
    "FAILED_PROVISION",
]

_FIRST_DELAY_SECONDS, _LONGEST_DELAY_SECONDS = 10, 300
_LONGEST_RESTART_SECONDS = 60
_OF_A_JOB: dict[str, State] = {"SUCCEEDED": "SUCCEEDED", "CANCELLED": "CANCELLED", "LOST": "LOST"}
_EXIT_CODES = {
    **dict.fromkeys(("READY", "SUCCEEDED", "ENDED"), ExitCode.DONE),
    **dict.fromkeys(("FAILED", "CRASH_LOOP", "BUDGET_SPENT"), ExitCode.JOB_FAILED),
    **dict.fromkeys(("NO_RESOURCES", "FAILED_PROVISION"), ExitCode.ERROR),
    "CANCELLED": ExitCode.CANCELLED,
}


@dataclass(frozen=True)
class TaskPhase:
    state: State
    run: Job | None = None
    """The latest attempt of the job that stands for the task."""
    reason: str = ""
    not_before: float = 0
    """When it may next be tried."""
    lacks_machines: bool = False
    """That is why it waits until then."""
    ends_at: float | None = None
    """When its job is to be cancelled."""

    @property
    def has_turn(self) -> bool:
        return self.state in ("STARTING", "RECOVERING")

    @property
    def is_pending(self) -> bool:
        return self.has_turn or self.state == "WAITING"

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "READY")

    @property
    def is_over(self) -> bool:
        return not self.is_pending and not self.is_running

    @property
    def outcome(self) -> ExitCode:
        return _EXIT_CODES.get(self.state, ExitCode.NOT_FINISHED)


def phases(approval: Approval, snapshot: StackSnapshot) -> dict[str, TaskPhase]:
    found: dict[str, TaskPhase] = {}
    sweeps, groups = defaultdict(list), defaultdict(list)
    for task in approval.tasks:
        found[task.name] = _phase_of(task, approval, snapshot, found)
        if task.sweep and task.sweep.max_parallel:
            sweeps[task.sweep.name].append(task)
        if task.membership:
            groups[task.membership.group].append(task)
    for tasks in sweeps.values():
        found |= _in_their_sweep(tasks, found, snapshot)
    for tasks in groups.values():
        found |= _in_their_group(tasks, found)
    if (controller := approval.controller) and not found[controller.name].is_running and not is_work_left(found):
        found[controller.name] = TaskPhase("ENDED", found[controller.name].run, "there is nothing left for it to do")
    return found


def in_force(snapshot: StackSnapshot) -> dict[str, TaskPhase]:
    return phases(snapshot.approval, snapshot) if snapshot.approval else {}


def is_work_left(found: Mapping[str, TaskPhase]) -> bool:
    return not all(phase.is_over for name, phase in found.items() if not workload_named(name).is_system)


def run_of(task: ApprovedTask, approval: Approval, snapshot: StackSnapshot) -> Job | None:
    """The latest attempt of the job that stands for the task under this approval, if there is one yet."""
    jobs = snapshot.jobs.get(task.name, {})
    followed = jobs.get(task.intent.follows or 0)
    run = followed.run if followed else task.intent.follows
    return next(
        (
            job
            for job in reversed(snapshot.jobs_of(task.name))
            if job.run == run or job.created.serial == approval.serial
        ),
        None,
    )


def _phase_of(
    task: ApprovedTask, approval: Approval, snapshot: StackSnapshot, earlier: Mapping[str, TaskPhase]
) -> TaskPhase:
    history, run = snapshot.history, run_of(task, approval, snapshot)
    is_in_force = history.serial == approval.serial  # or it is only being planned
    gave_up = history.gave_up.get(task.name) if is_in_force else None
    if run and run.is_active and not _is_unsynced(task, approval, snapshot):
        is_ready = workload_of(task).is_ready(run, history)
        return TaskPhase("READY" if is_ready else "RUNNING", run, ends_at=gave_up.at if gave_up else None)
    phase = _of_an_end(task, run, snapshot) if run and needs_job(task) else _before_a_job(task, run, approval, snapshot)
    if gave_up and (phase.is_pending or (run and not run.has_started)):
        return TaskPhase(gave_up.state, run, gave_up.reason)
    if not phase.is_pending:
        return phase
    if phase.state == "STARTING":
        before = {name: earlier.get(name) or _of_one_removed(name, snapshot) for name in task.after}
        unmet = [name for name, one in before.items() if one.state not in ("SUCCEEDED", "READY")]
        if failed := [name for name in unmet if before[name].is_over]:
            return TaskPhase("BLOCKED", reason=f"it comes after {first_few(failed)}, which did not succeed")
        if unmet:
            return TaskPhase("WAITING", reason=f"it comes after {first_few(unmet)}")
    if is_in_force and (failed_attempts := history.failed_attempts.get(task.name)):
        last, delay = (
            failed_attempts[-1],
            min(_FIRST_DELAY_SECONDS * 2 ** (len(failed_attempts) - 1), _LONGEST_DELAY_SECONDS),
        )
        return replace(phase, reason=last.reason, not_before=last.at + delay, lacks_machines=last.lacks_machines)
    return phase


def _of_one_removed(name: str, snapshot: StackSnapshot) -> TaskPhase:
    last = [job for job in snapshot.jobs_of(name) if job.created.job_kind != "exec"][-1:]
    return TaskPhase("SUCCEEDED" if last and last[0].status == "SUCCEEDED" else "CANCELLED")


def _is_unsynced(task: ApprovedTask, approval: Approval, snapshot: StackSnapshot) -> bool:
    """For a task that is owed ready nodes, and no job."""
    synced, is_pending = snapshot.history.synced.get(task.name), task.intent.pending or task.intent.still_pending
    return is_pending and not needs_job(task) and (synced is None or synced.serial < approval.serial)


def _before_a_job(task: ApprovedTask, run: Job | None, approval: Approval, snapshot: StackSnapshot) -> TaskPhase:
    is_pending = task.intent.pending or task.intent.still_pending
    if _is_unsynced(task, approval, snapshot) or (is_pending and needs_job(task)):
        return TaskPhase("STARTING", run)
    if run:
        return _of_an_end(task, run, snapshot)
    return TaskPhase("SUCCEEDED") if task.is_dev_box else TaskPhase("BLOCKED", reason="it is not to run")


def _of_an_end(task: ApprovedTask, run: Job, snapshot: StackSnapshot) -> TaskPhase:
    if phase := _after_a_failure(task, run, snapshot.jobs_of(task.name)):
        return phase
    if run.cancelled_by and run.status != "SUCCEEDED":
        return TaskPhase("CANCELLED", run, f"cancelled by {run.cancelled_by}")
    return TaskPhase(_OF_A_JOB.get(run.status, "FAILED"), run, run.detail)


def _after_a_failure(task: ApprovedTask, last: Job, jobs: Sequence[Job]) -> TaskPhase | None:
    """Whether another attempt follows. None means that the job's own status is final. `jobs` are all of the task's."""
    if last.cause == "crash_loop":
        return TaskPhase("CRASH_LOOP", last, last.detail)
    if (failure := failure_of(last, task, jobs)) is None:
        return None
    attempts = [(job, failure_of(job, task, jobs)) for job in jobs if job.run == last.run]
    what = f"job {last.id} {describe_failure(last, failure)}"
    if task.recovery and failure in ("error", "time_limit"):
        field, most = "max_restarts_on_errors", task.recovery.most_errors
        if failure == "time_limit":
            field, most = "max_restarts_on_time_limit", task.recovery.most_time_limits
        if (count := sum(kind == failure for _, kind in attempts)) > most:
            if failure == "error" and not most:
                return None
            return TaskPhase("BUDGET_SPENT", last, f"{what}, and job_recovery.{field} is {most}")
        what += f" (restart {count} of {most})"
    placed = [(job, kind) for job, kind in reversed(attempts) if kind != "unplaced"]
    quick = [kind for _, kind in takewhile(lambda attempt: seconds_run(attempt[0]) < LASTING_SECONDS, placed)]
    exits, losses = quick.count("listed"), quick.count("lost") + quick.count("unsent")
    if exits >= MOST_QUICK_EXITS or losses >= MOST_QUICK_LOSSES:
        return TaskPhase("CRASH_LOOP", last, f"{counted(len(quick), 'attempt')} in a row ended within a minute: {what}")
    # Only a script that fails needs a pause before its next attempt. Making new nodes takes time anyway.
    failures = exits + quick.count("error") if failure in ("listed", "error") else 0
    return TaskPhase("RECOVERING", last, what, end_of(last) + min(2**failures // 2, _LONGEST_RESTART_SECONDS))


def _in_their_sweep(
    tasks: Sequence[ApprovedTask], found: Mapping[str, TaskPhase], snapshot: StackSnapshot
) -> dict[str, TaskPhase]:
    """A place is free only once the nodes that had it have gone, or have stopped for the sake of their output."""

    def has_a_place(task: ApprovedTask) -> bool:
        phase, cluster = found[task.name], snapshot.clusters.get(task.key)
        has_stopped = cluster is not None and cluster.status == "STOPPED" and phase.is_over
        has_nodes = cluster is not None and cluster.status != "DOWN" and (task.intent.release or not phase.is_over)
        has_nodes &= not has_stopped
        return has_nodes or phase.state in ("RUNNING", "READY", "RECOVERING")

    sweep, placed, waiting = tasks[0].sweep, list(filter(has_a_place, tasks)), {}
    assert sweep and sweep.max_parallel
    for task in (task for task in tasks if found[task.name].state == "STARTING" and not has_a_place(task)):
        if len(placed) < sweep.max_parallel and not any(_own_gpus(task) & _own_gpus(one) for one in placed):
            placed.append(task)
        else:
            waiting[task.name] = TaskPhase("WAITING", reason=f"{sweep.name} runs {sweep.max_parallel} at a time")
    return waiting


def _own_gpus(task: ApprovedTask) -> set[str]:
    """Where the plan chose the devices, and no scheduler keeps two tasks apart."""
    is_pinned = task.job.gpus >= 1 and is_on_this_machine(task.pin)
    return {gpu for node in task.pin.resources for gpu in node.inputs.get("gpus", ())} if is_pinned else set()


def _in_their_group(tasks: Sequence[ApprovedTask], found: Mapping[str, TaskPhase]) -> dict[str, TaskPhase]:
    members = {task.name: task.membership for task in tasks if task.membership}
    starting = [name for name in members if found[name].state == "STARTING"]
    unplaced = [name for name in members if found[name].is_over and found[name].run is None]
    if starting and unplaced:
        reason = f"it starts together with {first_few(unplaced)}, which did not"
        changed = dict.fromkeys(starting, TaskPhase("BLOCKED", reason=reason))
    else:  # none has nodes while another waits for machines
        last = max((found[name] for name in starting), key=lambda one: one.not_before, default=None)
        changed = dict.fromkeys(starting, last) if last else {}
    now = {name: changed.get(name, found[name]) for name in members}
    primaries = [now[name] for name, member in members.items() if member.is_primary]
    if not all(one.is_over for one in primaries):
        return changed
    ended = max((end_of(one.run) for one in primaries if one.run), default=0)
    have_succeeded = all(one.state == "SUCCEEDED" for one in primaries)
    for name, member in ((name, member) for name, member in members.items() if not member.is_primary):
        if now[name].is_running:
            changed[name] = replace(now[name], ends_at=ended + member.delay_seconds * have_succeeded)
        elif now[name].state not in ("SUCCEEDED", "BLOCKED") and name not in unplaced:
            changed[name] = TaskPhase("ENDED", now[name].run, "its group's primary tasks have ended")
    return changed
