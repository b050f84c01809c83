"""Waits for nodes that are queued or starting, and says when to stop waiting."""

import threading
import time
from collections.abc import Iterator, Mapping

from skyiac.agent.node.waiting import backoff
from skyiac.events import Emit, Progress
from skyiac.lifecycle.phase import TaskPhase
from skyiac.observe.snapshot import TakeSnapshot
from skyiac.state.approval import ApprovedTask
from skyiac.state.stack import StackState
from skyiac.targets.cluster import Cluster
from skyiac.transport import UnreachableError

RECONNECT_SECONDS = 600

_LIMITS = {"admission": "kueue.admission_timeout", "scheduling": "provision_timeout"}


def slowing() -> Iterator[float]:
    """Yields pauses that are short for the first minute and then longer, since a wait may take days."""
    started, quick, slow = time.monotonic(), backoff(), backoff(2, 5)
    while True:
        yield next(quick if time.monotonic() - started < 60 else slow)


def is_awaited(cluster: Cluster | None) -> bool:
    """Whether the nodes are still on their way, or have yet to be seen to have read their deferred job."""
    return cluster is not None and (
        cluster.status == "PENDING" or (cluster.status == "UP" and cluster.has_deferred_job)
    )


def why_stop_waiting(cluster: Cluster | None, timeouts: Mapping[str, int], *, is_pending: bool = False) -> str | None:
    """Why the nodes will never come up, or None if they still may.

    With `is_pending`, the task has no job yet and any node that has ended counts, or it would be made again for ever.
    """
    for node in cluster.nodes if cluster else ():
        if node.termination and (is_pending or node.termination.cause == "failed_to_start"):
            return node.termination.reason
    if not (wait := cluster.wait if cluster else None):
        return None
    if wait.stage in timeouts and time.time() - wait.since > timeouts[wait.stage]:
        return f"{_LIMITS[wait.stage]} ({timeouts[wait.stage]} s) has passed. Raise it to go on {wait.reason}"
    return wait.reason if wait.is_terminal else None


def why_nodes_failed(task: ApprovedTask, phase: TaskPhase, cluster: Cluster | None) -> str | None:
    """As `why_stop_waiting`, but only for nodes that were made for the task's next job or for its deferred one."""
    are_new = cluster is not None and not (phase.latest_attempt and phase.latest_attempt.created.cluster == cluster.id)
    if phase.is_over or (phase.state == "RECOVERING" and not are_new):
        is_broken = phase.latest_attempt is not None and phase.latest_attempt.cause == "failed_to_start" and not are_new
        return why_stop_waiting(cluster, {}) if is_broken else None
    return why_stop_waiting(cluster, task.pin.timeouts, is_pending=phase.is_pending and are_new)


class NodeWatcher:
    """Polls one task's nodes and reports why they wait, until they are up or never will be."""

    def __init__(
        self, stack: StackState, take_snapshot: TakeSnapshot, task: str, timeouts: Mapping[str, int], emit: Emit
    ) -> None:
        self._stack, self._task, self._timeouts, self._emit = stack, task, timeouts, emit
        self._take_snapshot = take_snapshot
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        told, delays, reached = None, slowing(), time.monotonic()
        while not self._stopped.is_set():
            try:
                cluster = self._take_snapshot(self._stack, only=[self._task]).cluster_of(self._task)
            except UnreachableError:
                if time.monotonic() - reached > RECONNECT_SECONDS:
                    raise
            else:
                if not (cluster and is_awaited(cluster)) or why_stop_waiting(cluster, self._timeouts):
                    return
                if cluster.wait and cluster.wait.reason != told:
                    told, delays = cluster.wait.reason, slowing()
                    self._emit(Progress(told, self._task))
                reached = time.monotonic()
            self._stopped.wait(next(delays))
