"""Makes sure that a job's last attempt has stopped on every node (fencing), and chooses where the next one goes."""

from concurrent.futures import ThreadPoolExecutor

from skyiac.agent.protocol import operations as ops
from skyiac.errors import SkyiacError
from skyiac.events import Progress
from skyiac.executor.connection import Connection
from skyiac.lifecycle.actions import job_to_fence
from skyiac.lifecycle.phase import TaskPhase
from skyiac.lifecycle.recovery import failure_of
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.reconciler.failover import Failover
from skyiac.reconciler.locked_stack import LockedStack
from skyiac.state.approval import ApprovedTask
from skyiac.state.entries import Recovering
from skyiac.targets.api.nodes import Node
from skyiac.targets.cluster import Cluster


def recover(
    locked: LockedStack, task: ApprovedTask, phase: TaskPhase, snapshot: StackSnapshot, failover: Failover
) -> None:
    """A node that does not confirm that the attempt has stopped is marked for deletion, which also stops it."""
    job, cluster = job_to_fence(task, phase, snapshot), snapshot.clusters.get(task.key)
    assert job
    if cluster and phase.state != "RECOVERING":
        return _before_a_new_run(locked, cluster, job.id)
    locked.emit(Progress(f"recovering: {phase.reason}", task.name))
    failure = failure_of(job, task, snapshot.jobs_of(task.name))
    nodes = cluster.nodes_left if cluster and job.has_started else []
    discard = [node for node in nodes if failure == "time_limit" or node.id in job.lost_nodes or node.termination]
    if cluster and (asked := [node for node in nodes if node not in discard and node.state != "stopped"]):
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda node: _is_fenced(cluster, node, job.id), asked))
        discard += [node for node, is_fenced in zip(asked, answers, strict=True) if not is_fenced]
    has_lost_all = failure == "lost" and job.has_started and len(discard) == len(nodes)
    # If `where` differs, an earlier reconciler has moved the task and then crashed.
    if task.recovery and task.recovery.leaves_region and has_lost_all and job.created.where == task.pin.placement.where:
        failover.leave_region(task, snapshot.history.serial)
    ids = tuple(node.id for node in discard)
    return locked.stack.ledger.append(Recovering(task=task.name, job=job.id, reason=phase.reason, discard=ids))


def _before_a_new_run(locked: LockedStack, cluster: Cluster, job_id: int) -> None:
    """Fences a lost job before a new run. The plan has shown that these nodes stay, so none may be deleted."""
    for node in (node for node in cluster.nodes_that_are("up") if not _is_fenced(cluster, node, job_id)):
        raise SkyiacError(
            f"Job {job_id} may still be running on {node.name}, which does not answer or is stopping. "
            f"Run the command again, or remove the nodes with `skyiac destroy --target {cluster.task}`."
        )
    locked.stack.ledger.append(Recovering(task=cluster.task, job=job_id, reason=f"job {job_id} was lost"))


def _is_fenced(cluster: Cluster, node: Node, job_id: int) -> bool:
    try:
        with Connection(cluster.target, node) as connection:
            connection.request(ops.FENCE({"job": job_id}))
    except SkyiacError:
        return False
    return True
