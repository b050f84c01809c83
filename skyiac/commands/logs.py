"""Reads a job's output, or what was done to make its nodes."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from skyiac.agent.logs.joblog import stream_name
from skyiac.errors import ExitCode, NotFoundError, SkyiacError, worst
from skyiac.events import Emit, Event, Output, Progress, Warned, ignore
from skyiac.lifecycle.phase import in_force
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import counted, first_few
from skyiac.observe.follow import Followers, follow_to_the_end
from skyiac.observe.reports import Result
from skyiac.observe.snapshot import Look, observe, observe_nodes
from skyiac.observe.wait import slowing
from skyiac.planner.lookup import Reference, find_job, only_task, open_stack, task_names
from skyiac.reconciler.record import refresh
from skyiac.state.history import Job
from skyiac.state.provision_log import read_lines
from skyiac.state.stack import StackState

_POLL_SECONDS, _SURVEY_SECONDS = 0.5, 5
_UNATTENDED_SECONDS = 10
"""How long a move may be due before it is clear that nobody makes it."""


def _look(*, follow: bool) -> Look:
    """Whoever follows a job to its end records that end, so that a node that is lost later cannot repeat the job."""
    return refresh if follow else observe


class Runs:
    def __init__(self, stack: StackState, snapshot: StackSnapshot, names: Sequence[str], emit: Emit) -> None:
        self._stack, self._names, self._emit = stack, names, emit
        self._snapshot, self._now = snapshot, in_force(snapshot)
        self._latest: dict[str, Job] = {}
        self._known = {name: snapshot.history.last_job_id(name) for name in names}

    def read(self, *, follow: bool, tail: int | None, rank: int | None) -> Result:
        """A task that is about to run anew is waited for, rather than shown as it was."""
        coming = [name for name in self._pending() if follow and self._now[name].state != "RECOVERING"]
        jobs = {name: self._snapshot.jobs_of(name) for name in self._names if name not in coming}
        self._latest = {name: some[-1] for name, some in jobs.items() if some}
        attempts = [job for name, last in self._latest.items() for job in jobs[name] if job.run == last.run]
        with Followers(self._stack, self._emit, _look(follow=follow)) as followers:
            try:
                for job in sorted(attempts if tail is None else self._latest.values(), key=lambda job: job.is_active):
                    followers.add(job, follow=follow, tail=tail, rank=rank)
                    if not (job.is_active and follow):  # one after another, since nothing is live
                        self._take(followers.next_end())
                if follow:
                    self._follow(followers, rank)
            except KeyboardInterrupt:
                return Result.of(self._stack.name, self._latest.values(), interrupted=True)
        return self._result(self._pending() if follow else [])

    def _pending(self) -> list[str]:
        return [name for name in self._names if name in self._now and self._now[name].is_pending]

    def _has_controller(self) -> bool:
        controller = self._snapshot.approval.controller if self._snapshot.approval else None
        return controller is not None and bool(self._snapshot.active(controller.name))

    def _take(self, ended: Job | None) -> None:
        if ended and ended.id >= self._latest[ended.task].id:
            self._latest[ended.task] = ended

    def _follow(self, followers: Followers, rank: int | None) -> None:
        attended = time.time()
        while followers.running or self._pending():
            is_busy = any(not one.is_over and not one.is_pending and one.state != "READY" for one in self._now.values())
            if followers.running or is_busy or self._has_controller() or self._stack.lock_holder():
                attended = time.time()
            elif time.time() > max(attended, *(one.not_before for one in self._now.values())) + _UNATTENDED_SECONDS:
                return
            try:
                self._take(followers.next_end(_POLL_SECONDS if self._pending() else None))
            except TimeoutError:
                is_fresh = followers.running or time.time() - self._snapshot.at < _SURVEY_SECONDS
                if is_fresh and self._stack.ledger.read().length == self._snapshot.history.length:
                    continue
            self._snapshot = refresh(self._stack)
            self._now = in_force(self._snapshot)
            for name in self._names:
                new = [job for job in self._snapshot.jobs_of(name) if job.id > self._known[name]]
                self._known[name] = self._snapshot.history.last_job_id(name)
                for job in (job for job in new if job.created.job_kind != "exec"):
                    self._latest[name] = job
                    followers.add(job, rank=rank)

    def _result(self, pending: Sequence[str]) -> Result:
        name = self._stack.name
        if pending:
            self._emit(
                Warned(f"Nothing is there to start {first_few(pending)}. `skyiac reconcile {name} --watch` does that.")
            )
        codes = [job.outcome for job in self._latest.values() if job.task not in pending]
        codes += [ExitCode.NOT_FINISHED] * bool(pending)
        for task in (task for task in self._names if task in self._now and task in self._snapshot.history.gave_up):
            self._emit(Warned(f"{task} has been given up: {self._now[task].reason}"))
            codes.append(self._now[task].outcome)
        return Result.of(name, self._latest.values()).model_copy(update={"exit_code": worst(codes)})


_STAMP = "%Y-%m-%d %H:%M:%S"


def logs(
    stack: Reference,
    job_id: int | None = None,
    *,
    follow: bool = True,
    tail: int | None = None,
    rank: int | None = None,
    emit: Emit = ignore,
) -> Result:
    """Emits the output of one job, by default the latest of each task with its attempts. It works after `destroy`."""
    state, task = open_stack(stack)
    snapshot = _look(follow=follow)(state)
    names = task_names(state, snapshot, task)
    if job_id is not None:
        jobs = [find_job(state, snapshot, only_task(state, names), job_id)]
    else:
        jobs = [job for name in names for job in snapshot.jobs_of(name)[-1:]]
    now = in_force(snapshot)
    coming = [one for name in names if name in now and now[name].is_pending and (one := snapshot.approved_task(name))]
    if not jobs and not (follow and coming):
        raise NotFoundError(f"{task or state.name} has had no job yet. `skyiac logs --provision` shows its nodes.")
    ranks = max([*(job.created.num_nodes for job in jobs), *(one.job.num_nodes for one in coming)])
    if rank is not None and not 0 <= rank < ranks:
        raise SkyiacError(f"There is no rank {rank}: the job has {counted(ranks, 'rank')}, counted from 0.")
    if job_id is not None:
        return follow_to_the_end(state, jobs[0], emit, _look(follow=follow), follow=follow, tail=tail, rank=rank)
    return Runs(state, snapshot, names, emit).read(follow=follow, tail=tail, rank=rank)


def download_logs(
    stack: Reference, job_id: int | None, folder: Path, *, rank: int | None = None, emit: Emit = ignore
) -> list[Path]:
    """Writes the output so far under `folder`, a file for each phase and rank, and returns the files."""
    name = open_stack(stack)[0].name
    files: dict[Path, IO[bytes]] = {}
    with ExitStack() as closing:

        def write(event: Event) -> None:
            if not isinstance(event, Output):
                return emit(event)
            path = folder / name / event.job.task / str(event.job.id) / stream_name(event.phase, event.rank)
            if path not in files:
                path.parent.mkdir(parents=True, exist_ok=True)
                files[path] = closing.enter_context(path.open("wb"))
            files[path].write(event.data)
            return None

        logs(stack, job_id, follow=False, rank=rank, emit=write)
    return sorted(files)


def provision_logs(stack: Reference, *, follow: bool = True, tail: int | None = None, emit: Emit = ignore) -> Result:
    """Emits what has been done to the nodes. Following ends when provisioning does, whatever the jobs do."""
    state, task = open_stack(stack)
    names = task_names(state, observe_nodes(state), task)
    seen, delays, told = 0, slowing(), dict[str, str]()
    while True:
        is_busy = state.lock_holder() is not None  # asked first, so that no line can follow the last read
        lines = [line for line in read_lines(state) if line.number > seen and (not task or line.task in (None, task))]
        for line in lines if tail is None else lines[max(0, len(lines) - tail) :]:
            stamp = time.strftime(_STAMP, time.localtime(line.at))
            emit(Progress(f"{stamp}  {line.task + ': ' if line.task else ''}{line.text}"))
        if lines:
            seen, delays = lines[-1].number, slowing()
        clusters = {} if is_busy else observe_nodes(state).task_clusters
        for name, wait in ((name, clusters[name].wait) for name in names if name in clusters):
            if wait and wait.reason != told.get(name):
                told[name] = wait.reason
                emit(Progress(f"{time.strftime(_STAMP)}  {name}: {wait.reason}"))
            is_busy |= wait is not None
        if not (follow and is_busy):
            return Result(stack=state.name, exit_code=ExitCode.NOT_FINISHED if is_busy else ExitCode.DONE)
        tail = None
        time.sleep(next(delays))
