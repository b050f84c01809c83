"""One pass of `up`, as a pure function of the approval, the ledger and what was observed."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from skyiac.graph import Graph, Key, Resource, Step
from skyiac.infra.cluster import Cluster
from skyiac.infra.registry import is_node, target_of
from skyiac.infra.target import Shared
from skyiac.names import digest
from skyiac.planning.diff import disrupts, keeps_the_nodes, steps_for
from skyiac.planning.log_settings import log_settings
from skyiac.planning.peers import members_with, peers_of
from skyiac.planning.saving import has_left_files, is_save_due, why_held
from skyiac.planning.situation import Situation
from skyiac.planning.standing import Standing, standings
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.history import Job


@dataclass
class Moves:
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
    standings: dict[str, Standing] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(
            (self.cancel, self.end, self.recover, self.save, self.steps, self.start, self.launch, self.configure)
        )

    def wait_until(self, moment: float) -> None:
        self.due_at = min(moment, self.due_at or moment)


def desired(approval: Approval, situation: Situation, left_alone: Collection[str] = ()) -> Moves:
    graph: dict[str, list[Resource]] = {name: list(cluster.existing) for name, cluster in situation.clusters.items()}
    moves = Moves(graph=graph, standings=standings(approval, situation))
    for task in (task for task in approval.tasks if task.name not in left_alone):
        _move_task(task, approval, situation, moves)
    for shared in approval.shared:
        is_awaited = any(task.name == shared.goes_with for task in (*moves.launch, *moves.start))
        is_wanted = is_awaited or is_needed(shared, moves.graph)
        if shared.goes_with not in left_alone:
            _converge(shared.name, shared.resources if is_wanted else (), situation, moves)
    kept = {task.name for task in approval.tasks} | {shared.name for shared in approval.shared}
    kept |= situation.in_use.keys() | situation.lasting.keys() | set(left_alone)
    for name in situation.clusters.keys() - kept:
        cancels = approval.removed[name].cancels if name in approval.removed else ()
        if _is_clear(situation.active(name), cancels, moves):
            _converge(name, (), situation, moves)
    moves.graph = {name: resources for name, resources in moves.graph.items() if resources}
    return moves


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


def _move_task(task: ApprovedTask, approval: Approval, situation: Situation, moves: Moves) -> None:
    cluster, standing = situation.clusters.get(task.name), moves.standings[task.name]
    if standing.is_owed:
        return _bring_up(task, approval, situation, moves)
    if standing.run and standing.ends_at is not None:
        if standing.ends_at > situation.at:
            moves.wait_until(standing.ends_at)
        else:
            (moves.blockers if standing.run.is_ending else moves.end).append(standing.run)
    if cluster is None:
        return None
    is_released, is_idle = standing.is_over and task.intent.release, not situation.active(task.name)
    timer_deletes = bool(task.autostop and task.autostop.down)
    if (is_released or timer_deletes or has_left_files(cluster)) and is_idle and is_save_due(task, cluster, situation):
        moves.save.append(task)
    elif is_released:
        if _is_clear(situation.active(task.name), task.intent.cancels, moves) and not why_held(task.name, situation):
            _converge(task.name, (), situation, moves)
    elif cluster.status in ("UP", "PENDING") and standing.state != "BLOCKED":
        _keep_current(task, cluster, peers_of(task, approval, situation), approval.serial, situation, moves)
    return None


def _bring_up(task: ApprovedTask, approval: Approval, situation: Situation, moves: Moves) -> None:
    cluster, standing = situation.clusters.get(task.name), moves.standings[task.name]
    steps = steps_for(task.name, task.pin.resources, cluster) if cluster else []
    if cluster and cluster.may_have_seen_parcel and cluster.status in ("PENDING", "UP") and keeps_the_nodes(steps):
        return moves.starting.append(task)
    active, run = situation.active(task.name), standing.run
    in_the_way = [job for job in active if disrupts(steps) or (job.created.job_kind != "exec" and job != run)]
    if not _is_clear(in_the_way, task.intent.cancels, moves) or not standing.has_turn:
        return None
    if earlier := to_fence(task, standing, situation):
        fence = situation.history.recovering.get(task.name)
        if fence is None or fence.job != earlier.id:
            return moves.recover.append(task)
        if cluster and (doomed := [one for one in cluster.nodes_left if one.id in fence.discard]):
            return _discard({node.resource.key for node in doomed}, cluster, moves)
    if standing.not_before > situation.at:
        if cluster and standing.lacks_machines and task.intent.release and not active:
            _converge(task.name, (), situation, moves)
        return moves.wait_until(standing.not_before)
    steps_before = len(moves.steps)
    _converge(task.name, task.pin.resources, situation, moves)
    if cluster and cluster.nodes_that_are("stopped"):
        return moves.start.append(task)
    has_steps = len(moves.steps) > steps_before
    return (moves.launch if has_steps or _has_gathered(task, approval, situation, moves) else moves.starting).append(
        task
    )


def to_fence(task: ApprovedTask, standing: Standing, situation: Situation) -> Job | None:
    """The job that must be known to have stopped. One that was lost may still run on the nodes that are left."""
    if standing.state == "RECOVERING":
        return standing.run
    last, cluster = situation.latest_run(task.name), situation.clusters.get(task.name)
    left = {node.id for node in cluster.nodes_that_are("up")} if cluster else set()
    return last if last and last.status == "LOST" and left.intersection(last.created.cluster.split("+")) else None


def _has_gathered(task: ApprovedTask, approval: Approval, situation: Situation, moves: Moves) -> bool:
    """A group's jobs start once all of them have their nodes."""
    awaited = (
        one for one in members_with(task, approval) if one is task or moves.standings[one.name].state == "STARTING"
    )
    return all(one.name in situation.clusters and situation.clusters[one.name].status == "UP" for one in awaited)


def _discard(nodes: Collection[Key], cluster: Cluster, moves: Moves) -> None:
    going = [one for one in cluster.existing if one.key in nodes or any(key in nodes for key in one.after)]
    moves.graph[cluster.task] = [one for one in cluster.existing if one not in going]
    moves.steps += [Step(operation="delete", task=cluster.task, resource=one) for one in going]


def _keep_current(
    task: ApprovedTask, cluster: Cluster, peers: dict[str, str], serial: int, situation: Situation, moves: Moves
) -> None:
    """With nothing to run, nodes are never made, replaced or brought back."""
    if keeps_the_nodes(steps_for(task.name, task.pin.resources, cluster)):
        _converge(task.name, task.pin.resources, situation, moves)
    told = situation.history.configured.get(task.name)
    # Something that was set by hand since the approval stands.
    is_behind = told is None or (told.settings != settings_digest(task, cluster) and told.serial < serial)
    is_behind |= told is not None and not peers.items() <= told.peers.items()
    if is_behind and cluster.status == "UP" and not cluster.has_parcel:
        moves.configure.append(task)


def _is_clear(running: list[Job], may_cancel: tuple[int, ...], moves: Moves) -> bool:
    for job in running:
        (moves.cancel if job.id in may_cancel and not job.is_ending else moves.blockers).append(job)
    return not running


def _converge(task: str, wanted: tuple[Resource, ...], situation: Situation, moves: Moves) -> None:
    cluster = situation.clusters.get(task)
    if cluster and wanted and cluster.target is not target_of(wanted[0].type):
        # In a pass of its own, so that no failure can leave a task on two targets at once.
        moves.graph[task] = []
        moves.steps += [Step(operation="delete", task=task, resource=one) for one in cluster.resources]
        return
    steps = steps_for(task, wanted, cluster)
    if cluster and cluster.target.market and any(step.operation == "replace" for step in steps):
        going = {step.resource.key for step in steps if step.is_destructive}
        moves.graph[task] = [one for one in cluster.existing if one.key not in going]
        moves.steps += [
            Step(operation="delete", task=task, resource=one) for one in cluster.existing if one.key in going
        ]
        return
    moves.graph[task] = list(wanted)
    moves.steps += steps
