"""The loop of `up` and `reconcile`: observe, converge under the lock, and follow without it."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from skyiac.agent.node.waiting import backoff
from skyiac.errors import SkyiacError
from skyiac.events import Progress, Warned
from skyiac.lifecycle.actions import Actions, desired
from skyiac.lifecycle.phase import phases
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import CONTROLLER, size
from skyiac.observe.follow import Followers
from skyiac.observe.jobs import record_end
from skyiac.observe.snapshot import survey
from skyiac.observe.wait import is_awaited, why_nodes_failed
from skyiac.reconciler.actions import Convergence
from skyiac.reconciler.approve import same_input
from skyiac.reconciler.job_inputs import JobInputs
from skyiac.reconciler.locked_stack import LockedStack, lock_stack
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.history import Job
from skyiac.state.stack import StackState

Role = Literal["up", "reconcile", "controller"]
"""`up` keeps to the plan that it showed. The others go by whichever approval is in force."""

_LEDGER_SECONDS = 2
_WORTH_A_WARNING = ("CRASH_LOOP", "BUDGET_SPENT")


class Loop:
    def __init__(
        self,
        stack: StackState,
        approval: Approval,
        before: StackSnapshot,
        job_inputs: JobInputs,
        followers: Followers,
        role: Role,
    ) -> None:
        self.stack, self.approval, self.snapshot, self.followers = stack, approval, before, followers
        self._job_inputs, self._role = job_inputs, role
        self.steers = False
        """Whether the approval is stored and in force. Otherwise this loop only follows."""
        self.is_leaving = False
        """A controller that has its job is then left to make the moves."""
        self.lacking: dict[str, str] = {}
        """By task: why its job cannot be started from here."""
        self.finished_before = {
            (job.task, job.id) for jobs in before.jobs.values() for job in jobs.values() if not job.is_active
        }
        self._awaited: dict[str, str] = {}
        """By task: the nodes that this loop has waited for."""
        held = {task.name for task in approval.tasks if task.intent.excluded}
        self._not_its_own = {"up": held, "reconcile": set(), "controller": {CONTROLLER}}[role]
        self._jobs_before = sum(map(len, before.jobs.values()))
        self._for_later: set[str] = set()
        """Tasks that were waiting when a loop that is leaving began to submit. Short jobs must not keep it."""
        self._said: set[str] = set()
        self._error_delays = backoff(2, 60)
        self.actions = Actions()
        self.take_in(before, is_first=True)

    def take_in(self, snapshot: StackSnapshot, *, is_first: bool = False) -> None:
        """Another person's `up` or `destroy` may have taken over."""
        self.snapshot, current = snapshot, snapshot.approval
        is_own = current is not None and self.steers and current.serial == self.approval.serial
        if current and (is_own or self._role != "up" or (same_input(current, self.approval) and self._agrees(current))):
            self.approval, self.steers = current, True  # failover may have moved a task
        elif self.steers:
            self.steers = False
            if current and snapshot.history.approved:
                self.warn(
                    f"{snapshot.history.approved.by} has applied a newer plan, so this `up` will start nothing more."
                )
        if self.steers:
            self.actions = desired(self.approval, snapshot, self._left_alone(self.approval, snapshot))
        else:
            self.actions = Actions(phases=phases(self.approval, snapshot))
        for name, phase in () if is_first else self.actions.phases.items():
            if phase.state in _WORTH_A_WARNING:
                self.warn(f"{name} has been given up: {phase.reason}.")

    def _agrees(self, current: Approval) -> bool:
        """One from before this `up` must have nothing due that the plan did not show, but the end of a group."""
        if current.serial >= self.approval.serial:
            return True
        is_idle = not any(task.intent.pending for task in self.approval.tasks)
        return is_idle and not replace(desired(current, self.snapshot), end=[])

    def adopt(self, approval: Approval) -> None:
        """One that has just been planned under the lock, and stored if there was a need."""
        self.approval, self.steers = approval, approval.serial == self.stack.ledger.read().serial

    def warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.followers.emit(Warned(message))

    def _left_alone(self, approval: Approval, snapshot: StackSnapshot) -> set[str]:
        now = phases(approval, snapshot)
        if self.is_leaving and sum(map(len, snapshot.jobs.values())) == self._jobs_before:
            self._for_later = {name for name, one in now.items() if one.state == "WAITING"}
        alone = self._not_its_own | self._for_later
        due = (task for task in approval.tasks if now[task.name].has_turn and task.name not in alone)
        self.lacking = {task.name: lack for task in due if (lack := self._job_inputs.lack_of(task))}
        for name, lack in self.lacking.items():
            self.warn(f"{name} cannot be started: {lack}.")
        return alone | self.lacking.keys()

    def converge(self, locked: LockedStack, *, is_watched: bool = False) -> None:
        self.take_in(locked.survey())
        approval = self.approval if self.steers else self.snapshot.approval
        if approval and (self.steers or self._hopeless()):
            everything = {task.name for task in approval.tasks} | self.snapshot.clusters.keys()
            left_alone = self._left_alone if self.steers else lambda *_: everything
            convergence = Convergence(locked, approval, self._job_inputs, left_alone, is_watched=is_watched)
            self.take_in(convergence.run(self._hopeless()))

    def step(self) -> None:
        """Makes whatever moves are due."""
        if (self.actions or self._hopeless()) and not (self.is_leaving and self._controller_has_begun()):
            purpose = "up" if self._role == "up" else "reconcile"
            with lock_stack(self.stack, purpose, self.followers.emit, math.inf) as locked:
                self.converge(locked)

    def _controller_has_begun(self) -> bool:
        return any(job.started_at for job in self.snapshot.active(CONTROLLER))

    def run_while(self, is_busy: Callable[[], bool]) -> None:
        """A stack that recovers outlasts a cloud that does not answer for a while."""
        while is_busy():
            try:
                self._next_pass()
                self._error_delays = backoff(2, 60)
            except SkyiacError as error:
                if self._role == "up" and not any(task.recovery for task in self.tasks()):
                    raise
                self.followers.emit(Warned(f"{error} Trying again."))
                time.sleep(next(self._error_delays))
                self.actions.wait_until(time.time())

    def _next_pass(self) -> None:
        ended = self._wait()
        snapshot = survey(self.stack, record=True)
        if ended and not ended.is_active and snapshot.jobs[ended.task][ended.id].is_active:
            record_end(self.stack, ended)  # the follower saw it end, and the head has since gone out of reach
            snapshot = survey(self.stack, record=True)
        self.take_in(snapshot)
        self.step()

    def _wait(self) -> Job | None:
        """Until a job or a wait has ended, a move is due, or someone else has written to the ledger."""
        is_pending = any(one.is_pending or one.state == "READY" for one in self.actions.phases.values())
        only_follows = (
            self._role == "up" and not self.is_leaving and self.followers.running > self.followers.on_the_side
        )
        polls = is_pending or self.actions.due_at is not None or not only_follows
        while True:
            left = (self.actions.due_at or math.inf) - time.time()
            try:
                return self.followers.next_end(max(0, min(left, _LEDGER_SECONDS)) if polls else None)
            except TimeoutError:
                if left <= _LEDGER_SECONDS or self.stack.ledger.read().length != self.snapshot.history.length:
                    return None

    def _hopeless(self) -> list[str]:
        """By the approval in force, which is this loop's own or the one whose job it has attached to."""
        snapshot, approval = self.snapshot, self.snapshot.approval
        clusters = {name: one for name, one in snapshot.clusters.items() if one.id == self._awaited.get(name)}
        if not (approval and clusters):
            return []
        now = phases(approval, snapshot)
        return [one.name for one in approval.tasks if why_nodes_failed(one, now[one.name], clusters.get(one.name))]

    def tasks(self) -> list[ApprovedTask]:
        return [task for task in self.approval.tasks if task.name not in self._not_its_own]

    def watch(self) -> bool:
        """Follows what is under way, and says whether anything is that this loop must see to."""
        for task in (task for task in self.tasks() if is_awaited(self.snapshot.clusters.get(task.name))):
            self.await_nodes(task)
        for task in self.tasks():
            self._follow(task)
        for job in (job for job in self.actions.blockers if job.task != CONTROLLER):
            if self.followers.add(job, quiet=True):
                self.followers.emit(Progress(f"waiting for job {job.id} to end", job.task))
        is_watching = self.followers.running > self.followers.on_the_side
        return is_watching or self.actions.due_at is not None

    def _follow(self, task: ApprovedTask) -> None:
        """`up` shows every attempt, and a server until it is ready."""
        phase, shows = self.actions.phases[task.name], self._role == "up" and task.name != CONTROLLER
        if (run := phase.run) is None:
            return
        for job in (job for job in self.snapshot.jobs_of(task.name) if job.run == run.run and not job.is_deferred):
            if (job.task, job.id) in self.finished_before or not (job.is_active or shows):
                continue
            if task.name == CONTROLLER:
                self.followers.add(job, quiet=True, on_the_side=True)
            elif task.job.server and job.is_ready:
                self.followers.add(job, quiet=True, on_the_side=shows)
            else:
                self.followers.add(job, quiet=not shows, until_ready=task.job.server is not None)
                if task.job.server and job.is_active:  # it may be restarting, after it was ready
                    self.actions.wait_until(time.time() + _LEDGER_SECONDS)

    def await_nodes(self, task: ApprovedTask) -> None:
        approved, cluster = self.snapshot.approved_task(task.name) or task, self.snapshot.clusters[task.name]
        if self._awaited.get(task.name) != cluster.id and task in self.held_back() and self._role == "up":
            self.followers.emit(Warned(f"{self.too_large(task)}, so this command must stay until they are up."))
        self._awaited[task.name] = cluster.id
        self.followers.await_nodes(task.name, approved.pin.timeouts)

    def held_back(self) -> list[ApprovedTask]:
        """Their nodes are on their way, and nothing could be left for them."""
        clusters = self.snapshot.clusters
        return [
            task for task in self.actions.launch if task.name in clusters and clusters[task.name].status == "PENDING"
        ]

    def too_large(self, task: ApprovedTask) -> str:
        deferred_jobs = self.snapshot.clusters[task.name].target.deferred_jobs
        return (
            f"The uploads of {task.name} ({size(sum(upload.bytes for upload in task.uploads))}) are too large to wait "
            f"with its nodes, which can hold {size(deferred_jobs.limit if deferred_jobs else 0)} compressed"
        )
