"""Gives nodes that are up a job and its files, without changing the files of the jobs that they have already."""

from collections.abc import Mapping, Sequence
from typing import Any

from skyiac.agent.wire import Message
from skyiac.errors import SkyiacError
from skyiac.events import Progress, Warned
from skyiac.executor import launch
from skyiac.executor.connection import Connection
from skyiac.infra.cluster import Cluster
from skyiac.names import counted, size
from skyiac.state.approval import ApprovedTask, JobSpec
from skyiac.state.entries import JobCreated
from skyiac.state.history import Job
from skyiac.uploads.manifest import Manifest
from skyiac.workflows.operator import Operator
from skyiac.workflows.unknown_jobs import entries_for, last_known


def read_queue(operator: Operator, cluster: Cluster, head: Connection) -> tuple[Message, list[JobCreated]]:
    """Adds to the ledger the jobs that only the nodes know, as after a restore from a backup, and returns those too."""
    queue = head.call("queue", known=last_known(operator.stack.ledger.read(), cluster.task))
    for created in (adopted := entries_for(cluster, queue)):
        operator.stack.ledger.append(created)
        operator.emit(Warned(f"The nodes of {cluster.task} have job {created.job}, which the state did not know."))
    return queue, adopted


class Submission:
    """It takes the stack's lock from start to end, so that no other job or upload comes between."""

    def __init__(
        self, operator: Operator, task: ApprovedTask, cluster: Cluster, connections: Sequence[Connection]
    ) -> None:
        self._operator, self._task, self._cluster, self._connections = operator, task, cluster, connections
        launch.renew_daemons(connections)
        queue, adopted = read_queue(operator, cluster, connections[0])
        self._job_id, self._ahead = max(operator.next_job_id(task.name), queue["last"] + 1), queue["active"]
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
            self._operator.emit(Progress(uploaded, self._task.name))
        self._tell(report.notes)
        return bool(report.files or report.deleted or self.files_wait)

    def _queue_behind(self) -> None:
        beside = f"`skyiac ssh {self._operator.stack.name}/{self._task.name} -- COMMAND` runs beside it, with its files"
        if server := next((job["id"] for job in self._ahead if job["is_server"]), None):
            raise SkyiacError(
                f"The files have changed since job {server} of {self._task.name} started, and a server never makes "
                f"way for a job with other files. {beside}, and `skyiac up --replace-running` gives it the new ones."
            )
        self._generation += 1
        ahead = max(job["id"] for job in self._ahead)
        message = f"The files differ from those of job {ahead}, so job {self._job_id} waits for it to end. {beside}."
        self._operator.emit(Warned(message))

    def _tell(self, notes: Sequence[str]) -> None:
        for note in notes:
            self._operator.emit(Warned(f"{self._task.name}: {note}."))

    def submit(self, spec: JobSpec, secrets: Mapping[str, str], **facts: Any) -> Job:
        """`facts` are further fields of the job's entry in the ledger."""
        with self._operator.new_job(self._task, self._cluster, spec, self._job_id, **facts) as new:
            launch.submit(self._connections, new.order(secrets, self._generation))
        return new.job
