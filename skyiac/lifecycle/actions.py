"""One pass of `up`, as a pure function of the approval, the ledger and what was observed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from skyiac.graph import Graph, Key, Resource, Step
from skyiac.lifecycle.diff import disrupts, keeps_the_nodes, steps_for
from skyiac.lifecycle.log_settings import log_settings
from skyiac.lifecycle.peers import members_with, peers_of
from skyiac.lifecycle.phase import TaskPhase, phases
from skyiac.lifecycle.saving import has_left_files, is_save_due, why_held
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import digest
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.history import Job
from skyiac.targets.api.target import Shared
from skyiac.targets.cluster import Cluster
from skyiac.targets.registry import is_node, target_of


@dataclass
class Actions:
    """In the order in which they are made. Each kind waits for a pass in which none before it is left."""

    cancel: list[Job] = field(default_factory=list)
    """They are in the way of other jobs."""
    end: list[Job] = field(default_factory=list)
    """Their group has ended, or their task has been given up."""
    recover: list[ApprovedTask] = field(default_factory=list)
    """Their last attempt must be seen to have stopped everywhere."""
    save: list[ApprovedTask] = field(default_factory=list)
    """What their jobs wrote must be saved before their nodes may go."""
    steps: list[Step] = field(default_factory=list)
    start: list[ApprovedTask] = field(default_factory=list)
    launch: list[ApprovedTask] = field(default_factory=list)
    """On nodes that are up, or else in a parcel for them."""
    configure: list[ApprovedTask] = field(default_factory=list)
    graph: dict[str, list[Resource]] = field(default_factory=dict)
    """All that should exist now. `steps` lead there."""
    blockers: list[Job] = field(default_factory=list)
    """Running jobs whose end will let something happen."""
    starting: list[ApprovedTask] = field(default_factory=list)
    """Nodes must first start: their own, to open an older parcel, or those of their whole group."""
    due_at: float | None = None
    """When time alone will bring another move."""
    phases: dict[str, TaskPhase] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(
            (self.cancel, self.end, self.recover, self.save, self.steps, self.start, self.launch, self.configure)
        )

    def wait_until(self, moment: float) -> None:
        self.due_at = min(moment, self.due_at or moment)


def desired(approval: Approval, snapshot: StackSnapshot, left_alone: Collection[str] = ()) -> Actions:
    graph: dict[str, list[Resource]] = {name: list(cluster.existing) for name, cluster in snapshot.clusters.items()}
    actions = Actions(graph=graph, phases=phases(approval, snapshot))
    for task in (task for task in approval.tasks if task.name not in left_alone):
        _move_task(task, approval, snapshot, actions)
    for shared in approval.shared:
        is_awaited = any(task.name == shared.goes_with for task in (*actions.launch, *actions.start))
        is_wanted = is_awaited or is_needed(shared, actions.graph)
        if shared.goes_with not in left_alone:
            _converge(shared.name, shared.resources if is_wanted else (), snapshot, actions)
    kept = {task.name for task in approval.tasks} | {shared.name for shared in approval.shared}
    kept |= snapshot.in_use.keys() | snapshot.lasting.keys() | set(left_alone)
    for name in snapshot.clusters.keys() - kept:
        cancels = approval.removed[name].cancels if name in approval.removed else ()
        if _is_clear(snapshot.active(name), cancels, actions):
            _converge(name, (), snapshot, actions)
    actions.graph = {name: resources for name, resources in actions.graph.items() if resources}
    return actions


def is_needed(shared: Shared, graph: Graph) -> bool:
    return shared.goes_with is None or any(map(is_node, graph.get(shared.goes_with, ())))


def node_settings(task: ApprovedTask) -> dict[str, Any]:
    """What reaches the nodes over the transport, and so can change without touching a resource."""
    mounts = task.pin.mounts
    places = [*(upload.destination for upload in task.uploads), *(mount.destination for mount in mounts)]
    # A false `is_default` is left out, so that the digest of nodes that were told a timer without it stays the same.
    left_out = set() if task.autostop and task.autostop.is_default else {"is_default"}
    return {
        "autostop": task.autostop.model_dump(exclude=left_out) if task.autostop else None,
        "max_minutes": task.max_minutes,
        "hooks": [hook.model_dump() for hook in task.hooks],
        "envs": task.job.envs if task.hooks else {},
        "mounts": [place for place in places if place.startswith("/")],
        "storage": [mount.for_the_agent() for mount in mounts],
        "drain_seconds": task.drain_minutes * 60,
        # A node is furnished whenever it is told anything, and then finds that a disk has grown.
        "disk_sizes": [mount.data.gigabytes for mount in mounts if mount.is_disk and mount.data],
        **log_settings(task),
    }


def settings_digest(task: ApprovedTask, cluster: Cluster) -> str:
    return digest([node_settings(task), [(node.id, node.cpus, node.gpus) for node in cluster.nodes]])[:16]


def _move_task(task: ApprovedTask, approval: Approval, snapshot: StackSnapshot, actions: Actions) -> None:
    cluster, phase = snapshot.clusters.get(task.name), actions.phases[task.name]
    if phase.is_pending:
        return _bring_up(task, approval, snapshot, actions)
    if phase.run and phase.ends_at is not None:
        if phase.ends_at > snapshot.at:
            actions.wait_until(phase.ends_at)
        else:
            (actions.blockers if phase.run.is_ending else actions.end).append(phase.run)
    if cluster is None:
        return None
    is_ephemeral, is_idle = phase.is_over and task.intent.release, not snapshot.active(task.name)
    timer_deletes = bool(task.autostop and task.autostop.down)
    if (is_ephemeral or timer_deletes or has_left_files(cluster)) and is_idle and is_save_due(task, cluster, snapshot):
        actions.save.append(task)
    elif is_ephemeral:
        if _is_clear(snapshot.active(task.name), task.intent.cancels, actions) and not why_held(task.name, snapshot):
            _converge(task.name, (), snapshot, actions)
    elif cluster.status in ("UP", "PENDING") and phase.state != "BLOCKED":
        _keep_current(task, cluster, peers_of(task, approval, snapshot), approval.serial, snapshot, actions)
    return None


def _bring_up(task: ApprovedTask, approval: Approval, snapshot: StackSnapshot, actions: Actions) -> None:
    cluster, phase = snapshot.clusters.get(task.name), actions.phases[task.name]
    steps = steps_for(task.name, task.pin.resources, cluster) if cluster else []
    if (
        cluster
        and cluster.may_have_read_deferred_job
        and cluster.status in ("PENDING", "UP")
        and keeps_the_nodes(steps)
    ):
        return actions.starting.append(task)
    active, run = snapshot.active(task.name), phase.run
    in_the_way = [job for job in active if disrupts(steps) or (job.created.job_kind != "exec" and job != run)]
    if not _is_clear(in_the_way, task.intent.cancels, actions) or not phase.has_turn:
        return None
    if earlier := to_fence(task, phase, snapshot):
        fence = snapshot.history.recovering.get(task.name)
        if fence is None or fence.job != earlier.id:
            return actions.recover.append(task)
        if cluster and (doomed := [one for one in cluster.nodes_left if one.id in fence.discard]):
            return _discard({node.resource.key for node in doomed}, cluster, actions)
    if phase.not_before > snapshot.at:
        if cluster and phase.lacks_machines and task.intent.release and not active:
            _converge(task.name, (), snapshot, actions)
        return actions.wait_until(phase.not_before)
    steps_before = len(actions.steps)
    _converge(task.name, task.pin.resources, snapshot, actions)
    if cluster and cluster.nodes_that_are("stopped"):
        return actions.start.append(task)
    has_steps = len(actions.steps) > steps_before
    return (
        actions.launch if has_steps or _has_gathered(task, approval, snapshot, actions) else actions.starting
    ).append(task)


def to_fence(task: ApprovedTask, phase: TaskPhase, snapshot: StackSnapshot) -> Job | None:
    """The job that must be known to have stopped. One that was lost may still run on the nodes that are left."""
    if phase.state == "RECOVERING":
        return phase.run
    last, cluster = snapshot.latest_run(task.name), snapshot.clusters.get(task.name)
    left = {node.id for node in cluster.nodes_that_are("up")} if cluster else set()
    return last if last and last.status == "LOST" and left.intersection(last.created.cluster.split("+")) else None


def _has_gathered(task: ApprovedTask, approval: Approval, snapshot: StackSnapshot, actions: Actions) -> bool:
    """A group's jobs start once all of them have their nodes."""
    awaited = (
        one for one in members_with(task, approval) if one is task or actions.phases[one.name].state == "STARTING"
    )
    return all(one.name in snapshot.clusters and snapshot.clusters[one.name].status == "UP" for one in awaited)


def _discard(nodes: Collection[Key], cluster: Cluster, actions: Actions) -> None:
    going = [one for one in cluster.existing if one.key in nodes or any(key in nodes for key in one.after)]
    actions.graph[cluster.task] = [one for one in cluster.existing if one not in going]
    actions.steps += [Step(operation="delete", task=cluster.task, resource=one) for one in going]


def _keep_current(
    task: ApprovedTask, cluster: Cluster, peers: dict[str, str], serial: int, snapshot: StackSnapshot, actions: Actions
) -> None:
    """With nothing to run, nodes are never made, replaced or brought back."""
    if keeps_the_nodes(steps_for(task.name, task.pin.resources, cluster)):
        _converge(task.name, task.pin.resources, snapshot, actions)
    told = snapshot.history.configured.get(task.name)
    # Something that was set by hand since the approval stands.
    is_behind = told is None or (told.settings != settings_digest(task, cluster) and told.serial < serial)
    is_behind |= told is not None and not peers.items() <= told.peers.items()
    if is_behind and cluster.status == "UP" and not cluster.has_deferred_job:
        actions.configure.append(task)


def _is_clear(running: list[Job], may_cancel: tuple[int, ...], actions: Actions) -> bool:
    for job in running:
        (actions.cancel if job.id in may_cancel and not job.is_ending else actions.blockers).append(job)
    return not running


def _converge(task: str, wanted: tuple[Resource, ...], snapshot: StackSnapshot, actions: Actions) -> None:
    cluster = snapshot.clusters.get(task)
    if cluster and wanted and cluster.target is not target_of(wanted[0].type):
        # In a pass of its own, so that no failure can leave a task on two targets at once.
        actions.graph[task] = []
        actions.steps += [Step(operation="delete", task=task, resource=one) for one in cluster.resources]
        return
    steps = steps_for(task, wanted, cluster)
    if cluster and cluster.target.deletes_before_replacing and any(step.operation == "replace" for step in steps):
        going = {step.resource.key for step in steps if step.is_destructive}
        actions.graph[task] = [one for one in cluster.existing if one.key not in going]
        actions.steps += [
            Step(operation="delete", task=task, resource=one) for one in cluster.existing if one.key in going
        ]
        return
    actions.graph[task] = list(wanted)
    actions.steps += steps
