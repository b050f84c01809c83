"""How far each task of an approval has got, as a pure function of the ledger and what was observed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from skyiac.errors import ExitCode
from skyiac.infra.registry import is_on_this_machine
from skyiac.names import CONTROLLER, first_few
from skyiac.planning.recovery import end_of, verdict_on
from skyiac.planning.situation import Situation
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.history import Job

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
_OF_A_JOB: dict[str, State] = {"SUCCEEDED": "SUCCEEDED", "CANCELLED": "CANCELLED", "LOST": "LOST"}
_EXIT_CODES = {
    **dict.fromkeys(("READY", "SUCCEEDED", "ENDED"), ExitCode.DONE),
    **dict.fromkeys(("FAILED", "CRASH_LOOP", "BUDGET_SPENT"), ExitCode.JOB_FAILED),
    **dict.fromkeys(("NO_RESOURCES", "FAILED_PROVISION"), ExitCode.ERROR),
    "CANCELLED": ExitCode.CANCELLED,
}


@dataclass(frozen=True)
class Standing:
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
    def is_owed(self) -> bool:
        return self.has_turn or self.state == "WAITING"

    @property
    def is_over(self) -> bool:
        return not self.is_owed and self.state not in ("RUNNING", "READY")

    @property
    def outcome(self) -> ExitCode:
        return _EXIT_CODES.get(self.state, ExitCode.NOT_FINISHED)


def standings(approval: Approval, situation: Situation) -> dict[str, Standing]:
    found: dict[str, Standing] = {}
    sweeps, groups = defaultdict(list), defaultdict(list)
    for task in approval.tasks:
        found[task.name] = _standing(task, approval, situation, found)
        if task.sweep and task.sweep.max_parallel:
            sweeps[task.sweep.name].append(task)
        if task.membership:
            groups[task.membership.group].append(task)
    for tasks in sweeps.values():
        found |= _in_their_sweep(tasks, found, situation)
    for tasks in groups.values():
        found |= _in_their_group(tasks, found)
    if (own := found.get(CONTROLLER)) and own.state not in ("RUNNING", "READY") and not is_work_left(found):
        found[CONTROLLER] = Standing("ENDED", own.run, "there is nothing left for it to do")
    return found


def in_force(situation: Situation) -> dict[str, Standing]:
    return standings(situation.approval, situation) if situation.approval else {}


def is_work_left(found: Mapping[str, Standing]) -> bool:
    return not all(one.is_over for name, one in found.items() if name != CONTROLLER)


def needs_job(task: ApprovedTask) -> bool:
    return bool(task.job.run or (task.job.setup and task.intent.follows is None))


def run_of(task: ApprovedTask, approval: Approval, situation: Situation) -> Job | None:
    """The latest attempt of the job that stands for the task under this approval, if there is one yet."""
    jobs = situation.jobs.get(task.name, {})
    run = None if task.intent.follows is None else jobs[task.intent.follows].run
    return next(
        (
            job
            for job in reversed(situation.jobs_of(task.name))
            if job.run == run or job.created.serial == approval.serial
        ),
        None,
    )


def _standing(
    task: ApprovedTask, approval: Approval, situation: Situation, earlier: Mapping[str, Standing]
) -> Standing:
    history, run = situation.history, run_of(task, approval, situation)
    is_in_force = history.serial == approval.serial  # or it is only being planned
    gave_up = history.gave_up.get(task.name) if is_in_force else None
    if run and run.is_active and not _is_unsynced(task, approval, situation):
        is_ready = run.is_ready or (task.name == CONTROLLER and history.watching == run.id)
        return Standing("READY" if is_ready else "RUNNING", run, ends_at=gave_up.at if gave_up else None)
    standing = (
        _of_an_end(task, run, situation) if run and needs_job(task) else _before_a_job(task, run, approval, situation)
    )
    if gave_up and (standing.is_owed or (run and not run.has_started)):
        return Standing(gave_up.state, run, gave_up.reason)
    if not standing.is_owed:
        return standing
    if standing.state == "STARTING":
        before = {name: earlier.get(name) or _of_one_removed(name, situation) for name in task.after}
        unmet = [name for name, one in before.items() if one.state not in ("SUCCEEDED", "READY")]
        if failed := [name for name in unmet if before[name].is_over]:
            return Standing("BLOCKED", reason=f"it comes after {first_few(failed)}, which did not succeed")
        if unmet:
            return Standing("WAITING", reason=f"it comes after {first_few(unmet)}")
    if is_in_force and (setbacks := history.setbacks.get(task.name)):
        last, delay = setbacks[-1], min(_FIRST_DELAY_SECONDS * 2 ** (len(setbacks) - 1), _LONGEST_DELAY_SECONDS)
        return replace(standing, reason=last.reason, not_before=last.at + delay, lacks_machines=last.lacks_machines)
    return standing


def _of_one_removed(name: str, situation: Situation) -> Standing:
    last = [job for job in situation.jobs_of(name) if job.created.job_kind != "exec"][-1:]
    return Standing("SUCCEEDED" if last and last[0].status == "SUCCEEDED" else "CANCELLED")


def _is_unsynced(task: ApprovedTask, approval: Approval, situation: Situation) -> bool:
    """For a task that is owed ready nodes, and no job."""
    synced, is_owed = situation.history.synced.get(task.name), task.intent.owed or task.intent.still_owed
    return is_owed and not needs_job(task) and (synced is None or synced.serial < approval.serial)


def _before_a_job(task: ApprovedTask, run: Job | None, approval: Approval, situation: Situation) -> Standing:
    is_owed = task.intent.owed or task.intent.still_owed
    if _is_unsynced(task, approval, situation) or (is_owed and needs_job(task)):
        return Standing("STARTING", run)
    if run:
        return _of_an_end(task, run, situation)
    return Standing("SUCCEEDED") if task.is_dev_box else Standing("BLOCKED", reason="it is not to run")


def _of_an_end(task: ApprovedTask, run: Job, situation: Situation) -> Standing:
    if verdict := verdict_on(run, task, situation.jobs_of(task.name)):
        return Standing(verdict.state, run, verdict.reason, verdict.not_before)
    if run.cancelled_by and run.status != "SUCCEEDED":
        return Standing("CANCELLED", run, f"cancelled by {run.cancelled_by}")
    return Standing(_OF_A_JOB.get(run.status, "FAILED"), run, run.detail)


def _in_their_sweep(
    tasks: Sequence[ApprovedTask], found: Mapping[str, Standing], situation: Situation
) -> dict[str, Standing]:
    """A place is free only once the nodes that had it have gone, or have stopped for the sake of their output."""

    def has_a_place(task: ApprovedTask) -> bool:
        standing, cluster = found[task.name], situation.clusters.get(task.name)
        has_stopped = cluster is not None and cluster.status == "STOPPED" and standing.is_over
        has_nodes = cluster is not None and cluster.status != "DOWN" and (task.intent.release or not standing.is_over)
        has_nodes &= not has_stopped
        return has_nodes or standing.state in ("RUNNING", "READY", "RECOVERING")

    sweep, placed, waiting = tasks[0].sweep, list(filter(has_a_place, tasks)), {}
    assert sweep and sweep.max_parallel
    for task in (task for task in tasks if found[task.name].state == "STARTING" and not has_a_place(task)):
        if len(placed) < sweep.max_parallel and not any(_own_gpus(task) & _own_gpus(one) for one in placed):
            placed.append(task)
        else:
            waiting[task.name] = Standing("WAITING", reason=f"{sweep.name} runs {sweep.max_parallel} at a time")
    return waiting


def _own_gpus(task: ApprovedTask) -> set[str]:
    """Where the plan chose the devices, and no scheduler keeps two tasks apart."""
    is_pinned = task.job.gpus >= 1 and is_on_this_machine(task.pin)
    return {gpu for node in task.pin.resources for gpu in node.inputs.get("gpus", ())} if is_pinned else set()


def _in_their_group(tasks: Sequence[ApprovedTask], found: Mapping[str, Standing]) -> dict[str, Standing]:
    members = {task.name: task.membership for task in tasks if task.membership}
    starting = [name for name in members if found[name].state == "STARTING"]
    unplaced = [name for name in members if found[name].is_over and found[name].run is None]
    if starting and unplaced:
        reason = f"it starts together with {first_few(unplaced)}, which did not"
        changed = dict.fromkeys(starting, Standing("BLOCKED", reason=reason))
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
        if now[name].state in ("RUNNING", "READY"):
            changed[name] = replace(now[name], ends_at=ended + member.delay_seconds * have_succeeded)
        elif now[name].state not in ("SUCCEEDED", "BLOCKED") and name not in unplaced:
            changed[name] = Standing("ENDED", now[name].run, "its group's primary tasks have ended")
    return changed
