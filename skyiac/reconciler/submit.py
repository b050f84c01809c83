"""Gives a task's nodes their settings, their files and their job: directly, or in a parcel that waits for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from skyiac.agent.protocol.wire import Message
from skyiac.errors import SkyiacError
from skyiac.events import Progress, Warned
from skyiac.executor import deferred_job, launch
from skyiac.executor.connection import Connection, connected
from skyiac.executor.launch import SyncScope, configure, job_order
from skyiac.lifecycle.peers import peers_of
from skyiac.lifecycle.phase import needs_job, run_of
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import CONTROLLER, counted, size
from skyiac.observe.unknown_jobs import entries_for, last_known, unknown_to_the_plan
from skyiac.planner.node_settings import settings_to_deliver
from skyiac.reconciler.bucket_upload import BucketUpload
from skyiac.reconciler.job_inputs import JobInputs
from skyiac.reconciler.locked_stack import LockedStack
from skyiac.state.approval import Approval, ApprovedTask, JobSpec
from skyiac.state.entries import JobCreated, Synced
from skyiac.state.history import Job
from skyiac.storage.model import Remote
from skyiac.targets.cluster import Cluster
from skyiac.uploads.manifest import Manifest


def read_queue(locked: LockedStack, cluster: Cluster, head: Connection) -> tuple[Message, list[JobCreated]]:
    """Adds to the ledger the jobs that only the nodes know, as after a restore from a backup, and returns those too."""
    queue = head.call("queue", known=last_known(locked.stack.ledger.read(), cluster.task))
    for created in (adopted := entries_for(cluster, queue)):
        locked.stack.ledger.append(created)
        locked.emit(Warned(f"The nodes of {cluster.task} have job {created.job}, which the state did not know."))
    return queue, adopted


class Submission:
    """It takes the stack's lock from start to end, so that no other job or upload comes between."""

    def __init__(
        self, locked: LockedStack, task: ApprovedTask, cluster: Cluster, connections: Sequence[Connection]
    ) -> None:
        self._locked, self._task, self._cluster, self._connections = locked, task, cluster, connections
        launch.renew_daemons(connections)
        queue, adopted = read_queue(locked, cluster, connections[0])
        self._job_id, self._ahead = max(locked.next_job_id(task.name), queue["last"] + 1), queue["active"]
        self._generation = max((job["generation"] for job in self._ahead), default=0)
        runs = {created.job for created in adopted if created.job_kind == "run"}
        self.unknown_runs = [job["id"] for job in self._ahead if job["id"] in runs]
        """Runs of the task that are under way, and that the state did not know."""
        self.files_wait = False
        """The files are put in place when the job's turn comes."""

    def sync(self, manifest: Manifest, scope: launch.SyncScope, commit: str | None = None) -> bool:
        """Returns whether the nodes' files change. `commit` is the one that the job is to check out."""
        request = launch.sync_request(manifest, scope)
        if self._ahead:
            request |= {"ahead": [job["id"] for job in self._ahead], "job": self._job_id, "commit": commit}
            answers = launch.compare(self._connections, request)
            if any(answer["differs"] for answer in answers):
                self._queue_behind()
            elif not any(answer["waits"] for answer in answers):
                self._tell(launch.notes_of(self._connections, answers))
                return False
            self.files_wait = True
        report = launch.sync(self._connections, manifest, request)
        if report.files or report.deleted:
            removed = f", removed {report.deleted:,}" if report.deleted else ""
            uploaded = f"uploaded {counted(report.files, 'file')} ({size(report.bytes)}){removed}"
            self._locked.emit(Progress(uploaded, self._task.name))
        self._tell(report.notes)
        return bool(report.files or report.deleted or self.files_wait)

    def _queue_behind(self) -> None:
        beside = f"`skyiac ssh {self._locked.stack.name}/{self._task.name} -- COMMAND` runs beside it, with its files"
        if server := next((job["id"] for job in self._ahead if job["is_server"]), None):
            raise SkyiacError(
                f"The files have changed since job {server} of {self._task.name} started, and a server never makes "
                f"way for a job with other files. {beside}, and `skyiac up --replace-running` gives it the new ones."
            )
        self._generation += 1
        ahead = max(job["id"] for job in self._ahead)
        message = f"The files differ from those of job {ahead}, so job {self._job_id} waits for it to end. {beside}."
        self._locked.emit(Warned(message))

    def _tell(self, notes: Sequence[str]) -> None:
        for note in notes:
            self._locked.emit(Warned(f"{self._task.name}: {note}."))

    def submit(self, spec: JobSpec, secrets: Mapping[str, str], **facts: Any) -> Job:
        """`facts` are further fields of the job's entry in the ledger."""
        with self._locked.new_job(self._task, self._cluster, spec, self._job_id, **facts) as new:
            launch.submit(self._connections, new.order(secrets, self._generation))
        return new.job


class Submitter:
    def __init__(
        self,
        locked: LockedStack,
        job_inputs: JobInputs,
        task: ApprovedTask,
        approval: Approval,
        snapshot: StackSnapshot,
    ) -> None:
        self._locked, self._job_inputs, self._task = locked, job_inputs, task
        self._approval, self._snapshot = approval, snapshot

    def direct(self, cluster: Cluster, is_still_wanted: Callable[[], bool], *, launch: bool) -> None:
        locked, task = self._locked, self._task
        peers = peers_of(task, self._approval, self._snapshot)
        with connected(cluster.target, cluster.nodes) as connections:
            settings = settings_to_deliver(locked.stack, task, locked.emit)
            configure(connections, settings | {"starts_anew": launch and not task.is_dev_box, "peers": peers})
            locked.note_configured(task, cluster, peers)
            if not launch:
                return
            if any(mount.takes_rclone for mount in task.pin.mounts):
                from skyiac.executor.storage import provide_rclone

                provide_rclone(connections, locked.teller(task.name))
            self._launch(Submission(locked, task, cluster, connections), cluster, is_still_wanted)

    def _launch(self, submission: Submission, cluster: Cluster, is_still_wanted: Callable[[], bool]) -> None:
        task = self._task
        if submission.unknown_runs:
            raise unknown_to_the_plan(task.name, submission.unknown_runs[0])
        seeding = BucketUpload(self._locked, task, self._job_inputs.manifest(task))
        submission.sync(seeding.for_nodes(), SyncScope(), task.job.checkout.commit if task.job.checkout else None)
        self._note_synced(seeding, cluster, is_in_place=not submission.files_wait)
        if needs_job(task) and is_still_wanted():
            submission.submit(task.job, self._secrets(), **self._facts())
        elif submission.files_wait and not needs_job(task):  # only a job has a turn
            submission.submit(JobSpec(run=":", num_nodes=task.job.num_nodes), {}, job_kind="exec", name="upload")

    def defer(self, cluster: Cluster) -> bool:
        """False if the uploads fit in none."""
        locked, task, deferred_jobs = self._locked, self._task, cluster.target.deferred_jobs
        seeding = BucketUpload(locked, task, self._job_inputs.manifest(task))
        manifest, secrets, staging_object = seeding.for_nodes(), self._secrets(), None
        fits = deferred_jobs and deferred_job.fits(deferred_jobs, manifest, job_order(0, task.job, {}, secrets))
        if deferred_jobs is None or not (fits or task.staging_object):
            return False
        settings = settings_to_deliver(locked.stack, task, locked.emit)
        timeouts = task.pin.timeouts.get("scheduling")
        if task.staging_object and not fits:
            from skyiac.executor.storage import send_through_staging

            staging_object = send_through_staging(manifest, task.staging_object, secrets, locked.teller(task.name))
        if staging_object or any(mount.takes_rclone for mount in task.pin.mounts):
            from skyiac.storage.transfer import channel

            settings["channel"] = channel()
        if needs_job(task):
            with locked.new_job(task, cluster, task.job, was_deferred=True, **self._facts()) as job:
                deferred_job.leave(
                    deferred_jobs, cluster.nodes, settings, manifest, job.order(secrets), timeouts, staging_object
                )
        else:
            deferred_job.leave(deferred_jobs, cluster.nodes, settings, manifest, None, timeouts, staging_object)
        locked.note_configured(task, cluster)
        self._note_synced(seeding, cluster, task.staging_object if staging_object else None)
        return True

    def _secrets(self) -> dict[str, str]:
        own = self._job_inputs.secrets(self._task)
        if self._task.name != CONTROLLER:
            return own
        from skyiac.reconciler.controller import handover

        return own | handover(self._locked.stack, self._task, self._approval)

    def _note_synced(
        self, seeding: BucketUpload, cluster: Cluster, staging_object: Remote | None = None, *, is_in_place: bool = True
    ) -> None:
        task, serial = self._task, self._approval.serial
        seeding.note_synced()
        entry = Synced(
            task=task.name,
            cluster=cluster.id,
            serial=serial,
            manifest=task.manifest * is_in_place,
            staging_object=staging_object,
        )
        self._locked.stack.ledger.append(entry)

    def _facts(self) -> dict[str, Any]:
        task, approval, snapshot = self._task, self._approval, self._snapshot
        earlier = (run_of(other, approval, snapshot) for other in approval.tasks if other.name in task.after)
        facts = {
            "job_kind": "setup" if task.is_dev_box else "run",
            "name": "setup" if task.is_dev_box else task.name,
            "task_id": task.intent.task_id,
            "serial": approval.serial,
            "fingerprint": task.fingerprint,
            "manifest": task.manifest,
            "after": {job.task: job.run for job in earlier if job},
        }
        if (last := run_of(task, approval, snapshot)) is None:
            return facts
        same = {"task_id": last.created.task_id, "after": last.created.after, "first_attempt": last.run}
        return facts | same | {"attempt": last.created.attempt + 1}
