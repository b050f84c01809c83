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
from skyiac.lifecycle.actions import Actions, desired
from skyiac.lifecycle.phase import TaskPhase
from skyiac.lifecycle.saving import has_storage
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import who
from skyiac.observe.deferred import withdraw
from skyiac.observe.unknown_jobs import unknown_to_the_plan
from skyiac.observe.wait import why_give_up, why_nodes_failed
from skyiac.reconciler.apply import apply, take_back
from skyiac.reconciler.bucket_upload import BucketUpload
from skyiac.reconciler.cancel import cancel_jobs
from skyiac.reconciler.failover import Failover
from skyiac.reconciler.job_inputs import JobInputs
from skyiac.reconciler.locked_stack import LockedStack
from skyiac.reconciler.recover import recover
from skyiac.reconciler.retry import Retries
from skyiac.reconciler.submit import Submitter, read_queue
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.entries import GROUP_ENDED
from skyiac.state.errors import StateError
from skyiac.state.history import Job
from skyiac.targets.cluster import Cluster
from skyiac.targets.registry import is_node, target_of
from skyiac.transport import UnreachableError

# Nodes that are up this soon get their job directly, which is quicker and stores no secret.
_GRACE_SECONDS = {"admission": 2, "scheduling": 3, "start": 10}
_TO_REPORT_AN_END_SECONDS = 5

LeftAlone = Callable[[Approval, StackSnapshot], Collection[str]]


class Convergence:
    def __init__(
        self,
        locked: LockedStack,
        approval: Approval,
        job_inputs: JobInputs,
        left_alone: LeftAlone,
        *,
        is_watched: bool,
    ) -> None:
        """`is_watched` says that someone has only just approved the plan. An error then ends the command."""
        self._locked, self._approval, self._job_inputs, self._left_alone = locked, approval, job_inputs, left_alone
        self._failover, self._is_watched = Failover(locked), is_watched
        self._retries = Retries(locked, approval, is_watched=is_watched)
        self._before: dict[str, StackSnapshot] = {}
        """By task that has been given new machines: how things stood until then."""
        self._made_at: dict[str, float] = {}
        self._too_large: set[str] = set()
        """Tasks whose nodes are not up, and whose uploads fit in no parcel."""
        self._have_filled_buckets: set[str] = set()
        self._at_stake: Sequence[ApprovedTask] = ()
        """Those that the move under way is to start."""
        self._last_steps: list[Step] = []

    def run(self, awaited: Collection[str] = ()) -> StackSnapshot:
        """`awaited` are the tasks for whose nodes the caller has waited."""
        try:
            while True:
                snapshot = self._locked.survey()
                if not self._is_in_force():
                    return snapshot
                for job in (snapshot.jobs[one.task][one.job] for one in snapshot.adopted if self._is_watched):
                    if job.is_active:
                        raise unknown_to_the_plan(job.task, job.id)
                if snapshot.approval and snapshot.history.moved:
                    self._approval = snapshot.approval
                actions = desired(self._approval, snapshot, self._left_alone(self._approval, snapshot))
                actions.launch = [task for task in actions.launch if not self._is_held_back(task.name, snapshot)]
                if not self._remove_hopeless({*awaited, *self._made_at}, actions, snapshot):
                    if not actions:
                        return snapshot
                    self._try(actions, snapshot)
        except KeyboardInterrupt:
            self._see_to_idle_nodes()
            raise

    def _see_to_idle_nodes(self) -> None:
        """They would be admitted with nothing to run and no timer, and hold their accelerators."""
        for task in (task for task in self._approval.tasks if task.name in self._locked.without_work):
            nodes = list(filter(is_node, task.pin.resources))
            try:
                if (target := target_of(nodes[0].type)).nodes_go_together and target.clear(nodes):
                    self._locked.emit(Progress("removed the new nodes, which had no work yet", task.name))
                elif target.bills:
                    advice = "`skyiac up` gives them their job, and `skyiac destroy` deletes them."
                    self._locked.emit(Warned(f"The new nodes of {task.name} may be billing. {advice}"))
            except SkyiacError as error:
                self._locked.emit(Warned(f"The new nodes of {task.name} have no work, and are left: {error}"))

    def _remove_hopeless(self, new: Collection[str], actions: Actions, snapshot: StackSnapshot) -> bool:
        for task in (task for task in self._approval.tasks if task.name in new):
            if why := why_nodes_failed(task, actions.phases[task.name], snapshot.clusters.get(task.name)):
                self._retries.nodes_failed(task, why, actions.phases[task.name], snapshot)
                self._locked.without_work.discard(task.name)
                self._last_steps = []
                return True
        return False

    def _try(self, actions: Actions, snapshot: StackSnapshot) -> None:
        try:
            self._make(actions, snapshot)
        except SkyiacError as error:
            if isinstance(error, StateError) or not self._at_stake or self._is_watched:
                raise
            self._locked.stack.store.check_locks()
            self._last_steps = []
            for task in self._at_stake:
                self._retries.failed(task, str(error))

    def _is_in_force(self, task: ApprovedTask | None = None) -> bool:
        """`destroy` and `cancel` record their intent without the lock, so this can change at any time."""
        history = self._locked.stack.ledger.read()
        return (
            history.is_live and history.serial == self._approval.serial and not (task and task.name in history.gave_up)
        )

    def _is_held_back(self, task: str, snapshot: StackSnapshot) -> bool:
        return task in self._too_large and task in snapshot.clusters and snapshot.clusters[task].status == "PENDING"

    def _make(self, actions: Actions, snapshot: StackSnapshot) -> None:
        last_steps, self._last_steps, self._at_stake = self._last_steps, [], ()
        if actions.cancel or actions.end:
            self._cancel(actions.cancel, snapshot, f"replaced by the `up` of {who()}")
            for job in actions.end:
                gave_up = snapshot.history.gave_up.get(job.task)
                reason = gave_up.reason if gave_up else "its group's primary tasks have ended"
                self._cancel([job], snapshot, reason, None if gave_up else GROUP_ENDED)
        elif actions.recover:
            for task in actions.recover:
                self._at_stake = [task]
                recover(self._locked, task, actions.phases[task.name], snapshot, self._failover)
        elif actions.save:
            from skyiac.reconciler.save_output import save_or_hold

            for task in actions.save:
                save_or_hold(self._locked, task, snapshot.clusters[task.name], snapshot)
        elif self._fill_buckets(actions, snapshot):
            pass
        elif actions.steps:
            changing = {step.task for step in actions.steps if step.operation != "delete"}
            self._at_stake = [task for task in (*actions.launch, *actions.start) if task.name in changing]
            if actions.steps == last_steps:
                names = ", ".join(step.resource.name for step in actions.steps)
                raise SkyiacError(f"{names} went away again as soon as it was made. See `skyiac logs --provision`.")
            self._apply(actions, snapshot)
        elif actions.start:
            for task in actions.start:
                self._at_stake = [task]
                self._locked.start(snapshot.clusters[task.name])
        else:
            self._deliver_all(actions, snapshot)

    def _cancel(self, jobs: Sequence[Job], snapshot: StackSnapshot, reason: str, cause: str | None = None) -> None:
        for name in dict.fromkeys(job.task for job in jobs):
            own = [job for job in jobs if job.task == name]
            self._locked.emit(Progress(f"cancelling job {', '.join(str(job.id) for job in own)}", name))
            cancel_jobs(self._locked.stack, snapshot.clusters[name], own, reason, keep_place=True, cause=cause)

    def _apply(self, actions: Actions, snapshot: StackSnapshot) -> None:
        if self._finds_unknown_jobs(actions, snapshot):
            return
        self._save_what_would_go(actions, snapshot)
        nodes = [step for step in actions.steps if is_node(step.resource) and step.operation != "delete"]
        self._before |= {step.task: snapshot for step in nodes if step.operation == "create"}
        self._locked.without_work |= {step.task for step in nodes}
        try:
            apply(self._locked, actions.graph, actions.steps, snapshot, self._variables())
        except EngineError as error:
            faulty = {step.task for step in actions.steps if step.resource.key in error.error_texts}
            self._at_stake = [task for task in self._at_stake if task.name in faulty] or self._at_stake
            with self._taking_back_on_failure():
                self._failover.after(error, self._approval, actions.steps, snapshot)
            for task in (task for task in self._approval.tasks if task.name in self._failover.exhausted):
                self._retries.no_machines(task, self._failover.exhausted.pop(task.name))
                self._locked.without_work.discard(task.name)
        else:
            self._made_at |= {step.task: time.monotonic() for step in nodes}
            self._last_steps = actions.steps

    def _finds_unknown_jobs(self, actions: Actions, snapshot: StackSnapshot) -> bool:
        """On nodes that are about to go. The next pass then waits for those that are under way."""
        doomed, adopted = {step.resource.key for step in actions.steps if step.is_destructive}, []
        for name, cluster in snapshot.task_clusters.items():
            told, removal = snapshot.history.configured.get(name), self._approval.removed.get(name)
            is_prepared = (
                told and told.cluster == cluster.id and cluster.status == "UP" and not cluster.has_deferred_job
            )
            is_going = any(node.resource.key in doomed for node in cluster.nodes)
            if is_prepared and is_going and not (removal and removal.discards_output):
                with suppress(UnreachableError), Connection(cluster.target, cluster.nodes[0]) as head:
                    adopted += read_queue(self._locked, cluster, head)[1]
        return bool(adopted)

    def _save_what_would_go(self, actions: Actions, snapshot: StackSnapshot) -> None:
        """For nodes that are replaced or removed. `Actions.save` has seen to most of those that are released."""
        doomed = {step.resource.key for step in actions.steps if step.is_destructive}
        for name, cluster in snapshot.task_clusters.items():
            task, phase, removal = (
                self._approval.task(name),
                actions.phases.get(name),
                self._approval.removed.get(name),
            )
            is_ephemeral = task and phase and phase.is_over and task.intent.release
            if task and is_ephemeral and has_storage(task) and not (task.job.artifacts or task.intent.discards_output):
                is_ephemeral = False  # its mount may be for input only
            nodes = [node for node in cluster.nodes_with_files if node.resource.key in doomed or node.left_output]
            if nodes and not is_ephemeral and not (removal and removal.discards_output):
                from skyiac.reconciler.save_output import save_before_deleting

                is_recovering = phase is not None and phase.state == "RECOVERING"
                save_before_deleting(self._locked, cluster, nodes, snapshot, is_recovering=is_recovering)

    def _fill_buckets(self, actions: Actions, snapshot: StackSnapshot) -> bool:
        """Before any node is made, which would bill while it waits. True if that took a pass to make the buckets."""
        self._at_stake = uploading = [
            task
            for task in (*actions.start, *actions.launch)
            if task.name not in self._have_filled_buckets
            and any(one.has_uploads and one.remote for one in task.pin.mounts)
        ]
        if uploading and (steps := [one for one in actions.steps if is_data(one.task) and one.operation == "create"]):
            graph = {name: cluster.existing for name, cluster in snapshot.clusters.items() if cluster.existing}
            graph |= {one.task: actions.graph[one.task] for one in steps}  # type: ignore[misc]
            apply(self._locked, graph, steps, snapshot, self._variables())
            return True
        for task in uploading:
            self._at_stake = [task]
            BucketUpload(self._locked, task, self._job_inputs.manifest(task)).fill_buckets(
                self._job_inputs.secrets(task)
            )
            self._have_filled_buckets.add(task.name)
        self._at_stake = ()
        return False

    def _variables(self) -> dict[str, dict[str, str]]:
        return {task.name: task.job.envs | self._job_inputs.secrets(task) for task in self._approval.tasks}

    @contextmanager
    def _taking_back_on_failure(self) -> Iterator[None]:
        """The other new machines of this `up` would be left without their jobs too."""
        try:
            yield
        except SkyiacError as error:
            clusters = self._locked.survey().clusters
            idle = (name for name in self._before.keys() & self._locked.without_work & clusters.keys())
            new = sorted(name for name in idle if clusters[name].target.bills and self._has_grown(clusters[name]))
            for name in new:
                take_back(self._locked, [name], self._before[name])
            if not new:
                raise
            raise SkyiacError(f"{error}\nThe new nodes of {', '.join(new)} have been removed.") from error

    def _has_grown(self, cluster: Cluster) -> bool:
        before = self._before[cluster.task].clusters.get(cluster.task)
        return not {node.id for node in cluster.nodes} <= {node.id for node in (before.nodes if before else ())}

    def _after_grace(self, cluster: Cluster) -> Cluster:
        since = self._made_at.get(cluster.task)
        while since and (wait := cluster.wait) and not wait.is_terminal and not cluster.ending:
            if time.monotonic() - since > _GRACE_SECONDS[wait.stage]:
                break
            time.sleep(0.1)
            cluster = cluster.again()
        return cluster

    def _deliver_all(self, actions: Actions, snapshot: StackSnapshot) -> None:
        for task in (*actions.launch, *actions.configure):
            phase, cluster = actions.phases[task.name], self._after_grace(snapshot.clusters[task.name])
            self._at_stake = [task] * phase.is_pending
            if not self._is_in_force() or (why_give_up(cluster, {}) and task.name in self._made_at):
                return
            submitter = Submitter(self._locked, self._job_inputs, task, self._approval, snapshot)
            if cluster.has_deferred_job:
                withdraw(cluster, keep_place=True)
            elif cluster.status == "PENDING" and not submitter.defer(cluster):
                self._too_large.add(task.name)
            elif cluster.status == "UP":
                self._deliver(task, phase, submitter, cluster)
            if cluster.status in ("PENDING", "UP"):
                self._locked.without_work.discard(task.name)

    def _deliver(self, task: ApprovedTask, phase: TaskPhase, submitter: Submitter, cluster: Cluster) -> None:
        with self._taking_back_on_failure() if task.name in self._before else nullcontext():
            self._locked.bootstrap(task, cluster, task.job.envs | self._job_inputs.secrets(task))
        try:
            submitter.direct(cluster, partial(self._is_in_force, task), launch=phase.is_pending)
        except UnreachableError:
            # A node that has ended takes a moment to be reported. The next pass then sees to it.
            deadline = time.monotonic() + _TO_REPORT_AN_END_SECONDS * (not cluster.target.runs_on_this_machine)
            while not (task.name in self._made_at and why_nodes_failed(task, phase, cluster.again())):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
