"""The things that are done to a stack's nodes and jobs, each with its entry in the ledger."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from skyiac.engine.stale_lock import wait_for_engine
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Event, Progress, ResourceProgress, Warned
from skyiac.executor import launch
from skyiac.executor.connection import Connection, connected, on_each
from skyiac.executor.logs import download_logs
from skyiac.lifecycle.actions import settings_digest
from skyiac.lifecycle.saving import has_storage
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import counted
from skyiac.observe.jobs import head_of
from skyiac.observe.snapshot import survey
from skyiac.planner.node_settings import settings_to_deliver
from skyiac.scratch import remove_leftovers
from skyiac.state import LOCK_TIMEOUT_SECONDS, entries, last_jobs
from skyiac.state.approval import ApprovedTask, JobSpec
from skyiac.state.history import Job
from skyiac.state.provision_log import ProvisionLog
from skyiac.state.stack import StackState
from skyiac.targets.api.nodes import Node
from skyiac.targets.cluster import Cluster
from skyiac.transport import with_second_try


@dataclass(frozen=True)
class NewJob:
    job: Job
    spec: JobSpec
    variables: Mapping[str, str]
    logins: Mapping[str, str]

    def order(self, secrets: Mapping[str, str], generation: int = 0) -> dict[str, Any]:
        """The nodes get the job's entry too, in case the state is restored from a backup that lacks it."""
        order, created = launch.job_order(self.job.id, self.spec, self.variables, secrets), self.job.created
        order["spec"] |= {"uid": created.uid, "first_attempt": created.first_attempt, "generation": generation}
        order["spec"]["created"] = created.model_dump(mode="json")
        return {**order, "logins": self.logins}


class LockedStack:
    """The holder of a stack's lock. What it reports is kept for `logs --provision`."""

    def __init__(self, stack: StackState, emit: Emit, log: ProvisionLog) -> None:
        self.stack, self._emit, self.log = stack, emit, log
        self.without_work: set[str] = set()
        """Tasks whose nodes have been asked for, and have been told nothing yet."""

    def emit(self, event: Event) -> None:
        if isinstance(event, ResourceProgress):
            self.log.add(event.step.task, event.message)
        elif isinstance(event, Progress):
            self.log.add(event.task, event.message)
        elif isinstance(event, Warned):
            self.log.add(None, f"warning: {event.message}")
        self._emit(event)

    def survey(self) -> StackSnapshot:
        self.stack.store.check_locks()
        return survey(self.stack, record=True, holds_lock=True)

    def teller(self, task: str) -> Callable[[str], None]:
        return lambda message: self.emit(Progress(message, task))

    def bootstrap(self, task: ApprovedTask, cluster: Cluster, variables: Mapping[str, str]) -> None:
        blank = self._blank_disks(task)
        cluster.target.bootstrap(cluster.nodes, variables, self.teller(task.name), blank)
        if blank:
            self.stack.ledger.append(entries.DisksUsed(disks=tuple(blank.values())))

    def _blank_disks(self, task: ApprovedTask) -> dict[str, str]:
        """Those that the stack has made and never used, by name, each with what tells it from any other."""
        own = [one.data for one in task.pin.mounts if one.is_disk and one.data and one.data.is_own]
        stored = self.stack.checkpoint().resources if own else {}
        marks = {data.name: f"{disk.id} {disk.created}" for data in own for disk in stored.get(data.group, ())}
        return {name: mark for name, mark in marks.items() if mark not in self.stack.ledger.read().used_disks}

    def configure(self, task: ApprovedTask, cluster: Cluster, peers: Mapping[str, str] | None = None) -> None:
        """Without `peers`, the nodes keep those that they know."""
        self.bootstrap(task, cluster, {})
        settings = settings_to_deliver(self.stack, task, self.emit) | ({"peers": peers} if peers else {})
        with connected(cluster.target, cluster.nodes) as connections:
            launch.configure(connections, settings)
        self.note_configured(task, cluster, peers)

    def note_configured(self, task: ApprovedTask, cluster: Cluster, peers: Mapping[str, str] | None = None) -> None:
        history, settings = self.stack.ledger.read(), settings_digest(task, cluster)
        told = history.configured.get(task.name)
        known = dict(peers or (told.peers if told else {}))
        if told is None or (told.settings, told.peers) != (settings, known):
            self.stack.ledger.append(
                entries.Configured(
                    task=task.name,
                    cluster=cluster.id,
                    serial=history.serial,
                    settings=settings,
                    autostop=task.autostop,
                    peers=known,
                )
            )

    def next_job_id(self, task: str) -> int:
        """A ledger that was damaged or restored may lack jobs that have left other traces."""
        with_logs = map(int, filter(str.isdigit, self.stack.store.names(self.stack.key("logs", task))))
        return (
            max((*self.stack.ledger.read().jobs.get(task, ()), *with_logs, last_jobs.by_task(self.stack).get(task, 0)))
            + 1
        )

    @contextmanager
    def new_job(
        self, task: ApprovedTask, cluster: Cluster, spec: JobSpec, job_id: int | None = None, **facts: Any
    ) -> Iterator[NewJob]:
        """The job gets its id in the ledger, and the block submits it. `facts` are further fields of that entry."""
        cluster_name = task.name if task.name == self.stack.name else f"{self.stack.name}-{task.name}"
        job_id, now, place = job_id or self.next_job_id(task.name), time.time(), task.pin.placement
        stamp = time.strftime("%Y-%m-%d-%H-%M-%S", time.gmtime(now)) + f"-{int(now % 1 * 1e6):06}"
        created = entries.JobCreated(
            task=task.name,
            job=job_id,
            uid=os.urandom(4).hex(),
            has_storage=has_storage(task),
            head=cluster.nodes[0].id,
            cluster=cluster.id,
            num_nodes=spec.num_nodes,
            gpus=spec.gpus,
            priority=spec.priority,
            artifacts=spec.artifacts,
            where=place.where,
            artifact_store=next((one for one in task.pin.mounts if spec.artifacts and one.mode == "ARTIFACTS"), None),
            **{**facts, "task_id": facts.get("task_id") or f"sky-{stamp}_{cluster_name}_{job_id}"},
        )
        self.stack.ledger.append(created)
        last_jobs.note(self.stack, task.name, job_id)
        approved = self.stack.ledger.read().approved  # a controller runs it for whoever that was
        info = {"cluster_name": cluster_name, "cloud": place.infra, "region": place.region, "zone": place.zone}
        variables = {
            "SKYPILOT_TASK_ID": created.task_id,
            "SKYPILOT_CLUSTER_INFO": json.dumps(info),
            "SKYPILOT_USER": (approved.by if approved and created.serial else created.by).rpartition("@")[0],
            "SKYIAC_ATTEMPT": str(created.attempt),
            **({"SKYPILOT_JOBGROUP_NAME": task.membership.group} if task.membership else {}),
        }
        yield NewJob(Job(created, status="PENDING"), spec, variables, logins_for(task, cluster))
        self.without_work.discard(task.name)  # before anyone hears of it, and presses Ctrl-C to detach
        when = ", which starts by itself once the nodes do" if created.was_deferred else ""
        self._emit(Progress(f"submitted job {created.job}{when}", task.name))

    def start(self, cluster: Cluster) -> None:
        stopped = cluster.nodes_that_are("stopped")
        self.emit(Progress(f"starting {counted(len(stopped), 'stopped node')}", cluster.task))
        cluster.power.start(stopped)

    def wind_down(self, cluster: Cluster, nodes: Sequence[Node], event: str, snapshot: StackSnapshot) -> None:
        """Before nodes stop or go: runs their hooks and keeps the logs. No failure here keeps them running."""
        told = snapshot.history.configured.get(cluster.task)
        # A machine that was never prepared has no hooks, and may not answer at all.
        prepared = [
            node
            for node in nodes
            if not cluster.target.needs_bootstrap or (told and node.id in told.cluster.split("+"))
        ]
        running = [node for node in prepared if node.state == "up" and not cluster.has_deferred_job]
        with self._trying(f"run the hooks of {cluster.task}"):
            with_second_try(partial(self._run_hooks, cluster, running, event))
        if event == "down" and cluster.head and cluster.head in nodes:
            for job in snapshot.jobs_of(cluster.task):
                if head_of(job, cluster) and job.has_started and not self.stack.has_kept_logs(job):
                    with self._trying(f"keep the logs of job {job.id} of {cluster.task}"):
                        with_second_try(partial(self._keep_logs, cluster, cluster.head, job))

    def _run_hooks(self, cluster: Cluster, nodes: Sequence[Node], event: str) -> None:
        with connected(cluster.target, nodes) as connections:
            answers = on_each(lambda connection: connection.call("hooks", event=event), connections)
        for connection, answer in zip(connections, answers, strict=True):
            for failure in answer.get("failures", ()):
                self.emit(Warned(f"A {event} hook on {connection.node.name} {failure}"))
            for problem in answer.get("unsent", ()):
                self.emit(Warned(f"On {connection.node.name}, {problem}."))
            if answer.get("unshipped"):
                self.emit(Warned(f"{cluster.task}: {answer['unshipped']}"))

    def _keep_logs(self, cluster: Cluster, head: Node, job: Job) -> None:
        if head.state == "up":
            with Connection(cluster.target, head) as connection, self.stack.keep_logs(job) as folder:
                download_logs(connection, job.id, folder)
        elif (remains := cluster.target.collect(head)) and os.path.isdir(logs := remains.job(job.id).logs):
            with self.stack.keep_logs(job) as folder:
                shutil.copytree(logs, folder, dirs_exist_ok=True)

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except (SkyiacError, OSError) as error:
            self._emit(Warned(f"Could not {what}: {error}"))
        self.stack.store.check_locks()  # what comes next deletes or stops nodes


@contextmanager
def lock_stack(
    stack: StackState, purpose: str, emit: Emit, timeout: float = LOCK_TIMEOUT_SECONDS
) -> Iterator[LockedStack]:
    with stack.lock(purpose, lambda message: emit(Progress(message)), timeout), ProvisionLog(stack) as log:
        wait_for_engine(stack, emit, timeout)
        remove_leftovers()
        locked = LockedStack(stack, emit, log)
        try:
            yield locked
        except SkyiacError as error:
            with suppress(SkyiacError):  # the state itself may be what has failed
                log.add(None, f"{purpose} failed: {error}")
            raise


def logins_for(task: ApprovedTask, cluster: Cluster) -> dict[str, str]:
    """On the user's own machine rclone acts as the user. Scripts never see these, and no other node gets any."""
    if not (cluster.target.runs_on_this_machine and any(mount.takes_rclone for mount in task.pin.mounts)):
        return {}
    from skyiac.storage.transfer import own_logins

    return own_logins()
