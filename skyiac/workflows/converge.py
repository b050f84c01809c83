"""Makes the moves that `desired` names, under the lock, until none is left."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

from skyiac.engine.failure import EngineError
from skyiac.errors import SkyiacError
from skyiac.events import Progress, Warned
from skyiac.executor.connection import Connection
from skyiac.graph import Step, is_data
from skyiac.infra.cluster import Cluster
from skyiac.infra.registry import is_node, target_of
from skyiac.names import who
from skyiac.planning.desired import Moves, desired
from skyiac.planning.saving import has_storage
from skyiac.planning.situation import Situation
from skyiac.planning.standing import Standing
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.entries import GROUP_ENDED
from skyiac.state.failure import StateError
from skyiac.state.history import Job
from skyiac.transport import UnreachableError
from skyiac.workflows.applying import apply, take_back
from skyiac.workflows.cancelling import cancel_jobs
from skyiac.workflows.delivering import Delivery
from skyiac.workflows.failover import Failover
from skyiac.workflows.operator import Operator
from skyiac.workflows.parcels import withdraw
from skyiac.workflows.recovering import recover
from skyiac.workflows.seeding import Seeding
from skyiac.workflows.setbacks import Setbacks
from skyiac.workflows.submitting import read_queue
from skyiac.workflows.supplies import Supplies
from skyiac.workflows.unknown_jobs import unknown_to_the_plan
from skyiac.workflows.waiting import why_give_up, why_hopeless

# Nodes that are up this soon get their job directly, which is quicker and stores no secret.
_GRACE_SECONDS = {"admission": 2, "scheduling": 3, "start": 10}
_TO_REPORT_AN_END_SECONDS = 5

LeftAlone = Callable[[Approval, Situation], Collection[str]]


class Convergence:
    def __init__(
        self,
        operator: Operator,
        approval: Approval,
        supplies: Supplies,
        left_alone: LeftAlone,
        *,
        is_watched: bool,
    ) -> None:
        """`is_watched` says that someone has only just approved the plan. An error then ends the command."""
        self._operator, self._approval, self._supplies, self._left_alone = operator, approval, supplies, left_alone
        self._failover, self._is_watched = Failover(operator), is_watched
        self._setbacks = Setbacks(operator, approval, is_watched=is_watched)
        self._before: dict[str, Situation] = {}
        """By task that has been given new machines: how things stood until then."""
        self._made_at: dict[str, float] = {}
        self._too_large: set[str] = set()
        """Tasks whose nodes are not up, and whose uploads fit in no parcel."""
        self._have_filled_buckets: set[str] = set()
        self._at_stake: Sequence[ApprovedTask] = ()
        """Those that the move under way is to start."""
        self._last_steps: list[Step] = []

    def run(self, awaited: Collection[str] = ()) -> Situation:
        """`awaited` are the tasks for whose nodes the caller has waited."""
        try:
            while True:
                situation = self._operator.survey()
                if not self._is_in_force():
                    return situation
                for job in (situation.jobs[one.task][one.job] for one in situation.adopted if self._is_watched):
                    if job.is_active:
                        raise unknown_to_the_plan(job.task, job.id)
                if situation.approval and situation.history.moved:
                    self._approval = situation.approval
                moves = desired(self._approval, situation, self._left_alone(self._approval, situation))
                moves.launch = [task for task in moves.launch if not self._is_held_back(task.name, situation)]
                if not self._remove_hopeless({*awaited, *self._made_at}, moves, situation):
                    if not moves:
                        return situation
                    self._try(moves, situation)
        except KeyboardInterrupt:
            self._see_to_idle_nodes()
            raise

    def _see_to_idle_nodes(self) -> None:
        """They would be admitted with nothing to run and no timer, and hold their accelerators."""
        for task in (task for task in self._approval.tasks if task.name in self._operator.without_work):
            nodes = list(filter(is_node, task.pin.resources))
            try:
                if (target := target_of(nodes[0].type)).nodes_go_together and target.clear(nodes):
                    self._operator.emit(Progress("removed the new nodes, which had no work yet", task.name))
                elif target.market:
                    advice = "`skyiac up` gives them their job, and `skyiac destroy` deletes them."
                    self._operator.emit(Warned(f"The new nodes of {task.name} may be billing. {advice}"))
            except SkyiacError as error:
                self._operator.emit(Warned(f"The new nodes of {task.name} have no work, and are left: {error}"))

    def _remove_hopeless(self, new: Collection[str], moves: Moves, situation: Situation) -> bool:
        for task in (task for task in self._approval.tasks if task.name in new):
            if why := why_hopeless(task, moves.standings[task.name], situation.clusters.get(task.name)):
                self._setbacks.nodes_failed(task, why, moves.standings[task.name], situation)
                self._operator.without_work.discard(task.name)
                self._last_steps = []
                return True
        return False

    def _try(self, moves: Moves, situation: Situation) -> None:
        try:
            self._make(moves, situation)
        except SkyiacError as error:
            if isinstance(error, StateError) or not self._at_stake or self._is_watched:
                raise
            self._operator.stack.store.check_locks()
            self._last_steps = []
            for task in self._at_stake:
                self._setbacks.failed(task, str(error))

    def _is_in_force(self, task: ApprovedTask | None = None) -> bool:
        """`destroy` and `cancel` record their intent without the lock, so this can change at any time."""
        history = self._operator.stack.ledger.read()
        return (
            history.is_live and history.serial == self._approval.serial and not (task and task.name in history.gave_up)
        )

    def _is_held_back(self, task: str, situation: Situation) -> bool:
        return task in self._too_large and task in situation.clusters and situation.clusters[task].status == "PENDING"

    def _make(self, moves: Moves, situation: Situation) -> None:
        last_steps, self._last_steps, self._at_stake = self._last_steps, [], ()
        if moves.cancel or moves.end:
            self._cancel(moves.cancel, situation, f"replaced by the `up` of {who()}")
            for job in moves.end:
                gave_up = situation.history.gave_up.get(job.task)
                reason = gave_up.reason if gave_up else "its group's primary tasks have ended"
                self._cancel([job], situation, reason, None if gave_up else GROUP_ENDED)
        elif moves.recover:
            for task in moves.recover:
                self._at_stake = [task]
                recover(self._operator, task, moves.standings[task.name], situation, self._failover)
        elif moves.save:
            from skyiac.workflows.outputs import save_or_hold

            for task in moves.save:
                save_or_hold(self._operator, task, situation.clusters[task.name], situation)
        elif self._fill_buckets(moves, situation):
            pass
        elif moves.steps:
            changing = {step.task for step in moves.steps if step.operation != "delete"}
            self._at_stake = [task for task in (*moves.launch, *moves.start) if task.name in changing]
            if moves.steps == last_steps:
                names = ", ".join(step.resource.name for step in moves.steps)
                raise SkyiacError(f"{names} went away again as soon as it was made. See `skyiac logs --provision`.")
            self._apply(moves, situation)
        elif moves.start:
            for task in moves.start:
                self._at_stake = [task]
                self._operator.start(situation.clusters[task.name])
        else:
            self._deliver_all(moves, situation)

    def _cancel(self, jobs: Sequence[Job], situation: Situation, reason: str, cause: str | None = None) -> None:
        for name in dict.fromkeys(job.task for job in jobs):
            own = [job for job in jobs if job.task == name]
            self._operator.emit(Progress(f"cancelling job {', '.join(str(job.id) for job in own)}", name))
            cancel_jobs(self._operator.stack, situation.clusters[name], own, reason, keep_place=True, cause=cause)

    def _apply(self, moves: Moves, situation: Situation) -> None:
        if self._finds_unknown_jobs(moves, situation):
            return
        self._save_what_would_go(moves, situation)
        nodes = [step for step in moves.steps if is_node(step.resource) and step.operation != "delete"]
        self._before |= {step.task: situation for step in nodes if step.operation == "create"}
        self._operator.without_work |= {step.task for step in nodes}
        try:
            apply(self._operator, moves.graph, moves.steps, situation, self._variables())
        except EngineError as error:
            faulty = {step.task for step in moves.steps if step.resource.key in error.complaints}
            self._at_stake = [task for task in self._at_stake if task.name in faulty] or self._at_stake
            with self._taking_back_on_failure():
                self._failover.after(error, self._approval, moves.steps, situation)
            for task in (task for task in self._approval.tasks if task.name in self._failover.exhausted):
                self._setbacks.no_machines(task, self._failover.exhausted.pop(task.name))
                self._operator.without_work.discard(task.name)
        else:
            self._made_at |= {step.task: time.monotonic() for step in nodes}
            self._last_steps = moves.steps

    def _finds_unknown_jobs(self, moves: Moves, situation: Situation) -> bool:
        """On nodes that are about to go. The next pass then waits for those that are under way."""
        doomed, adopted = {step.resource.key for step in moves.steps if step.is_destructive}, []
        for name, cluster in situation.task_clusters.items():
            told, removal = situation.history.configured.get(name), self._approval.removed.get(name)
            is_prepared = told and told.cluster == cluster.id and cluster.status == "UP" and not cluster.has_parcel
            is_going = any(node.resource.key in doomed for node in cluster.nodes)
            if is_prepared and is_going and not (removal and removal.discards_output):
                with suppress(UnreachableError), Connection(cluster.target, cluster.nodes[0]) as head:
                    adopted += read_queue(self._operator, cluster, head)[1]
        return bool(adopted)

    def _save_what_would_go(self, moves: Moves, situation: Situation) -> None:
        """For nodes that are replaced or removed. `Moves.save` has seen to most of those that are released."""
        doomed = {step.resource.key for step in moves.steps if step.is_destructive}
        for name, cluster in situation.task_clusters.items():
            task, standing, removal = (
                self._approval.task(name),
                moves.standings.get(name),
                self._approval.removed.get(name),
            )
            is_released = task and standing and standing.is_over and task.intent.release
            if task and is_released and has_storage(task) and not (task.job.artifacts or task.intent.discards_output):
                is_released = False  # its mount may be for input only
            nodes = [node for node in cluster.nodes_with_files if node.resource.key in doomed or node.left_output]
            if nodes and not is_released and not (removal and removal.discards_output):
                from skyiac.workflows.outputs import save_before_deleting

                is_recovering = standing is not None and standing.state == "RECOVERING"
                save_before_deleting(self._operator, cluster, nodes, situation, is_recovering=is_recovering)

    def _fill_buckets(self, moves: Moves, situation: Situation) -> bool:
        """Before any node is made, which would bill while it waits. True if that took a pass to make the buckets."""
        self._at_stake = uploading = [
            task
            for task in (*moves.start, *moves.launch)
            if task.name not in self._have_filled_buckets
            and any(one.has_uploads and one.remote for one in task.pin.mounts)
        ]
        if uploading and (steps := [one for one in moves.steps if is_data(one.task) and one.operation == "create"]):
            graph = {name: cluster.existing for name, cluster in situation.clusters.items() if cluster.existing}
            graph |= {one.task: moves.graph[one.task] for one in steps}  # type: ignore[misc]
            apply(self._operator, graph, steps, situation, self._variables())
            return True
        for task in uploading:
            self._at_stake = [task]
            Seeding(self._operator, task, self._supplies.manifest(task)).fill_buckets(self._supplies.secrets(task))
            self._have_filled_buckets.add(task.name)
        self._at_stake = ()
        return False

    def _variables(self) -> dict[str, dict[str, str]]:
        return {task.name: task.job.envs | self._supplies.secrets(task) for task in self._approval.tasks}

    @contextmanager
    def _taking_back_on_failure(self) -> Iterator[None]:
        """The other new machines of this `up` would be left without their jobs too."""
        try:
            yield
        except SkyiacError as error:
            clusters = self._operator.survey().clusters
            idle = (name for name in self._before.keys() & self._operator.without_work & clusters.keys())
            new = sorted(name for name in idle if clusters[name].target.market and self._has_grown(clusters[name]))
            for name in new:
                take_back(self._operator, [name], self._before[name])
            if not new:
                raise
            raise SkyiacError(f"{error}\nThe new nodes of {', '.join(new)} have been removed.") from error

    def _has_grown(self, cluster: Cluster) -> bool:
        before = self._before[cluster.task].clusters.get(cluster.task)
        return not {node.id for node in cluster.nodes} <= {node.id for node in (before.nodes if before else ())}

    def _after_grace(self, cluster: Cluster) -> Cluster:
        since = self._made_at.get(cluster.task)
        while since and (wait := cluster.wait) and not wait.is_hopeless and not cluster.ending:
            if time.monotonic() - since > _GRACE_SECONDS[wait.stage]:
                break
            time.sleep(0.1)
            cluster = cluster.again()
        return cluster

    def _deliver_all(self, moves: Moves, situation: Situation) -> None:
        for task in (*moves.launch, *moves.configure):
            standing, cluster = moves.standings[task.name], self._after_grace(situation.clusters[task.name])
            self._at_stake = [task] * standing.is_owed
            if not self._is_in_force() or (why_give_up(cluster, {}) and task.name in self._made_at):
                return
            delivery = Delivery(self._operator, self._supplies, task, self._approval, situation)
            if cluster.has_parcel:
                withdraw(cluster, keep_place=True)
            elif cluster.status == "PENDING" and not delivery.in_a_parcel(cluster):
                self._too_large.add(task.name)
            elif cluster.status == "UP":
                self._deliver(task, standing, delivery, cluster)
            if cluster.status in ("PENDING", "UP"):
                self._operator.without_work.discard(task.name)

    def _deliver(self, task: ApprovedTask, standing: Standing, delivery: Delivery, cluster: Cluster) -> None:
        with self._taking_back_on_failure() if task.name in self._before else nullcontext():
            self._operator.furnish(task, cluster, task.job.envs | self._supplies.secrets(task))
        try:
            delivery.direct(cluster, partial(self._is_in_force, task), launch=standing.is_owed)
        except UnreachableError:
            # A node that has ended takes a moment to be reported. The next pass then sees to it.
            deadline = time.monotonic() + _TO_REPORT_AN_END_SECONDS * (not cluster.target.runs_on_this_machine)
            while not (task.name in self._made_at and why_hopeless(task, standing, cluster.again())):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
