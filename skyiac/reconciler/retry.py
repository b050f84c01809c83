"""What becomes of a task that does not get its nodes or its job: it is tried again, or ends in a named state."""

import math
import time
from dataclasses import replace

from skyiac.events import Progress, Warned
from skyiac.lifecycle.diff import steps_for
from skyiac.lifecycle.phase import TaskPhase
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.observe.jobs import record_end
from skyiac.reconciler.apply import apply
from skyiac.reconciler.locked_stack import LockedStack
from skyiac.spec.limits import MAX_WAIT_SECONDS
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.entries import UNPLACED, FailedAttempt, GaveUp, GivenUp
from skyiac.targets.cluster import Cluster
from skyiac.targets.registry import TARGETS

_MOST_ERRORS = 5


class Retries:
    def __init__(self, locked: LockedStack, approval: Approval, *, is_watched: bool) -> None:
        """`is_watched` says that someone has only just approved the plan, and can mend what is wrong."""
        self._locked, self._approval, self._is_watched = locked, approval, is_watched

    def no_machines(self, task: ApprovedTask, reason: str) -> None:
        timeouts = 0 if self._is_watched else task.recovery.wait_seconds if task.recovery else MAX_WAIT_SECONDS
        earlier = [one for one in self._so_far(task) if one.lacks_machines]
        waited = time.time() - earlier[0].at if earlier else 0
        if waited < (math.inf if self._approval.retries_until_up else timeouts):
            self._locked.stack.ledger.append(FailedAttempt(task=task.name, reason=reason, lacks_machines=True))
            self._locked.emit(Progress(f"{reason} Asking again shortly."))
        else:
            more = ", allow more regions or GPUs, or have the quota raised"
            advice = (
                f"Add --retry-until-up to keep asking{more if TARGETS[task.pin.placement.infra].has_fallbacks else ''}."
            )
            self._give_up(task, "NO_RESOURCES", f"{reason}\n{advice}")

    def failed(self, task: ApprovedTask, reason: str) -> None:
        if sum(not one.lacks_machines for one in self._so_far(task)) + 1 < _MOST_ERRORS:
            self._locked.stack.ledger.append(FailedAttempt(task=task.name, reason=reason, lacks_machines=False))
            self._locked.emit(Warned(f"{task.name} will be tried again: {reason}"))
        else:
            self._give_up(task, "FAILED_PROVISION", f"{task.name} could not be started, {_MOST_ERRORS} times: {reason}")

    def nodes_failed(self, task: ApprovedTask, why: str, phase: TaskPhase, snapshot: StackSnapshot) -> None:
        """Removes nodes that will not come up."""
        cluster = snapshot.clusters[task.name]
        # Nodes that only took too long for a first attempt have met the limit that the task set for that.
        run = phase.run
        is_a_later_attempt = run is not None and (run.created.attempt > 1 or not run.is_active)
        tries_again = task.recovery and not _is_broken(cluster) and (is_a_later_attempt or cluster.ending)
        reason = f"The nodes of {task.name} did not come up, and have been removed: {why.rstrip('.')}."
        for job in snapshot.active(task.name):
            failed = replace(job, status="FAILED_SETUP", detail=why, cause="failed_to_start")
            record_end(
                self._locked.stack, replace(failed, status="CANCELLED", cause=UNPLACED) if tries_again else failed
            )
        graph = {name: one.existing for name, one in snapshot.clusters.items() if name != task.name and one.existing}
        apply(self._locked, graph, steps_for(task.name, (), cluster), snapshot, {})
        if tries_again:
            Retries(self._locked, self._approval, is_watched=False).no_machines(task, reason)
        else:
            self._give_up(task, "FAILED_PROVISION", reason)

    def _so_far(self, task: ApprovedTask) -> tuple[FailedAttempt, ...]:
        return self._locked.stack.ledger.read().failed_attempts.get(task.name, ())

    def _give_up(self, task: ApprovedTask, state: GivenUp, reason: str) -> None:
        self._locked.log.add(task.name, reason)
        entry = GaveUp(task=task.name, serial=self._approval.serial, state=state, reason=reason)
        self._locked.stack.ledger.append(entry)


def _is_broken(cluster: Cluster) -> bool:
    """Other nodes would do no better."""
    failed = any(node.ending and node.ending.cause == "failed_to_start" for node in cluster.nodes)
    return failed or bool(cluster.wait and cluster.wait.is_terminal)
