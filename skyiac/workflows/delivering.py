"""Gives a task's nodes their settings, their files and their job: directly, or in a parcel that waits for them."""

from collections.abc import Callable
from typing import Any

from skyiac.executor import parcel
from skyiac.executor.connection import connected
from skyiac.executor.launch import SyncScope, configure, job_order
from skyiac.infra.cluster import Cluster
from skyiac.names import CONTROLLER
from skyiac.planning.peers import peers_of
from skyiac.planning.situation import Situation
from skyiac.planning.standing import needs_job, run_of
from skyiac.state.approval import Approval, ApprovedTask, JobSpec
from skyiac.state.entries import Synced
from skyiac.storage.model import Remote
from skyiac.workflows.log_keys import settings_to_deliver
from skyiac.workflows.operator import Operator
from skyiac.workflows.seeding import Seeding
from skyiac.workflows.submitting import Submission
from skyiac.workflows.supplies import Supplies
from skyiac.workflows.unknown_jobs import unknown_to_the_plan


class Delivery:
    def __init__(
        self, operator: Operator, supplies: Supplies, task: ApprovedTask, approval: Approval, situation: Situation
    ) -> None:
        self._operator, self._supplies, self._task = operator, supplies, task
        self._approval, self._situation = approval, situation

    def direct(self, cluster: Cluster, is_still_wanted: Callable[[], bool], *, launch: bool) -> None:
        operator, task = self._operator, self._task
        peers = peers_of(task, self._approval, self._situation)
        with connected(cluster.target, cluster.nodes) as connections:
            settings = settings_to_deliver(operator.stack, task, operator.emit)
            configure(connections, settings | {"starts_anew": launch and not task.is_dev_box, "peers": peers})
            operator.note_configured(task, cluster, peers)
            if not launch:
                return
            if any(mount.takes_rclone for mount in task.pin.mounts):
                from skyiac.executor.storage import provide_rclone

                provide_rclone(connections, operator.teller(task.name))
            self._launch(Submission(operator, task, cluster, connections), cluster, is_still_wanted)

    def _launch(self, submission: Submission, cluster: Cluster, is_still_wanted: Callable[[], bool]) -> None:
        task = self._task
        if submission.unknown_runs:
            raise unknown_to_the_plan(task.name, submission.unknown_runs[0])
        seeding = Seeding(self._operator, task, self._supplies.manifest(task))
        submission.sync(seeding.for_nodes(), SyncScope(), task.job.checkout.commit if task.job.checkout else None)
        self._note_synced(seeding, cluster, is_in_place=not submission.files_wait)
        if needs_job(task) and is_still_wanted():
            submission.submit(task.job, self._secrets(), **self._facts())
        elif submission.files_wait and not needs_job(task):  # only a job has a turn
            submission.submit(JobSpec(run=":", num_nodes=task.job.num_nodes), {}, job_kind="exec", name="upload")

    def in_a_parcel(self, cluster: Cluster) -> bool:
        """False if the uploads fit in none."""
        operator, task, parcels = self._operator, self._task, cluster.target.parcels
        seeding = Seeding(operator, task, self._supplies.manifest(task))
        manifest, secrets, detour = seeding.for_nodes(), self._secrets(), None
        fits = parcels and parcel.fits(parcels, manifest, job_order(0, task.job, {}, secrets))
        if parcels is None or not (fits or task.detour):
            return False
        settings = settings_to_deliver(operator.stack, task, operator.emit)
        patience = task.pin.patience.get("scheduling")
        if task.detour and not fits:
            from skyiac.executor.storage import send_by_detour

            detour = send_by_detour(manifest, task.detour, secrets, operator.teller(task.name))
        if detour or any(mount.takes_rclone for mount in task.pin.mounts):
            from skyiac.storage.transfer import channel

            settings["channel"] = channel()
        if needs_job(task):
            with operator.new_job(task, cluster, task.job, in_parcel=True, **self._facts()) as job:
                parcel.leave(parcels, cluster.nodes, settings, manifest, job.order(secrets), patience, detour)
        else:
            parcel.leave(parcels, cluster.nodes, settings, manifest, None, patience, detour)
        operator.note_configured(task, cluster)
        self._note_synced(seeding, cluster, task.detour if detour else None)
        return True

    def _secrets(self) -> dict[str, str]:
        own = self._supplies.secrets(self._task)
        if self._task.name != CONTROLLER:
            return own
        from skyiac.workflows.handover import handover

        return own | handover(self._operator.stack, self._task, self._approval)

    def _note_synced(
        self, seeding: Seeding, cluster: Cluster, detour: Remote | None = None, *, is_in_place: bool = True
    ) -> None:
        task, serial = self._task, self._approval.serial
        seeding.note_synced()
        entry = Synced(
            task=task.name, cluster=cluster.id, serial=serial, manifest=task.manifest * is_in_place, detour=detour
        )
        self._operator.stack.ledger.append(entry)

    def _facts(self) -> dict[str, Any]:
        task, approval, situation = self._task, self._approval, self._situation
        earlier = (run_of(other, approval, situation) for other in approval.tasks if other.name in task.after)
        facts = {
            "job_kind": "setup" if task.is_dev_box else "run",
            "name": "setup" if task.is_dev_box else task.name,
            "task_id": task.intent.task_id,
            "serial": approval.serial,
            "fingerprint": task.fingerprint,
            "manifest": task.manifest,
            "after": {job.task: job.run for job in earlier if job},
        }
        if (last := run_of(task, approval, situation)) is None:
            return facts
        same = {"task_id": last.created.task_id, "after": last.created.after, "first_attempt": last.run}
        return facts | same | {"attempt": last.created.attempt + 1}
