"""How the jobs of one task stand: from its head node, or from what its nodes have left."""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from skyiac.agent.logs.joblog import total_bytes
from skyiac.agent.node.paths import read_json
from skyiac.agent.protocol.wire import Message
from skyiac.errors import SkyiacError
from skyiac.state.entries import NEVER_ARRIVED, JobEnded, JobStatus
from skyiac.state.history import OF_AN_END, Job
from skyiac.state.stack import StackState
from skyiac.targets.api.nodes import Node, Termination
from skyiac.targets.cluster import Cluster

# Larger logs wait until their nodes are about to go, so that the end of a job is not held up.
_KEPT_AT_ONCE_BYTES = 16 << 20
_NEVER_ARRIVED = "it never reached the nodes"


def with_record(job: Job, record: Message) -> Job:
    facts = {key: record[key] for key in ("status", "exit_code", "detail", "started_at", "ended_at")}
    facts |= {"cause": record.get("cause"), "lost_nodes": tuple(record.get("lost_nodes", ()))}
    facts |= {"saves": record.get("saves", False), "unsaved": record.get("unsaved")}
    facts["links_out"] = record.get("links_out", False)
    facts |= {key: tuple(record.get(key, ())) for key in ("unmatched", "notes")}
    facts["is_being_cancelled"] = record["ending"] == "CANCELLED" and not facts["cause"]
    is_ending = record["ending"] is not None
    return replace(
        job, is_ending=is_ending, is_ready=bool(record.get("ready_at")) and not is_ending, is_deferred=False, **facts
    )


def _ended_by(job: Job, ending: Termination) -> Job:
    """Running out of memory is known to be a failure. Of a node that was taken away, the outcome is not known."""
    known: dict[str, tuple[JobStatus, int | None]] = {
        "out_of_memory": ("FAILED", 137),
        "failed_to_start": ("FAILED_SETUP", None),
    }
    status, code = known.get(ending.cause, ("LOST" if ending.had_started else "CANCELLED", None))
    return replace(job, status=status, exit_code=code, detail=ending.reason, cause=ending.cause)


def _blamed(job: Job, cluster: Cluster, ranks: Collection[int]) -> Job:
    """A script that fails once another rank's node has gone is not at fault."""
    if job.status not in ("LOST", "FAILED", "FAILED_SETUP") or cluster.target.runs_on_this_machine:
        return job
    for ending in (node.ending for node in cluster.again().nodes if node.ending and node.rank in ranks):
        if job.status == "LOST" or (ending.at and job.ended_at and ending.at <= job.ended_at):
            return _ended_by(job, ending)
    return job


def head_of(job: Job, cluster: Cluster | None) -> Node | None:
    """The node that was given the job, if the state still knows it."""
    return cluster.head if cluster and cluster.head and cluster.head.id == job.created.head else None


def record_end(stack: StackState, job: Job) -> None:
    if stack.ledger.read().jobs[job.task][job.id].is_active:
        stack.ledger.append(JobEnded(task=job.task, job=job.id, **{name: getattr(job, name) for name in OF_AN_END}))


class Probe:
    def __init__(self, stack: StackState, cluster: Cluster | None, *, record: bool, is_quiet: bool) -> None:
        self._stack, self.cluster, self._record, self._is_quiet = stack, cluster, record, is_quiet

    def look_at(self, jobs: list[Job]) -> list[Job]:
        seen: dict[int, Job] = {}
        cluster = self.cluster
        if cluster and cluster.head and cluster.head.state != "gone" and cluster.nodes_that_are("pending"):
            here = [job for job in jobs if head_of(job, cluster)]
            # A node that has run can look pending for a moment, as when its kubelet restarts.
            seen = {
                job.id: job if self._has_arrived(job, cluster) else self._not_on_the_head(job, cluster) for job in here
            }
        elif cluster and cluster.head and cluster.head.state == "up":
            here = [job for job in jobs if head_of(job, cluster)]
            try:
                seen = self._ask(cluster, cluster.head, here)
            except SkyiacError as error:
                self.cluster = cluster = cluster.again()
                if cluster.head and cluster.head.state == "up":  # out of reach is not lost
                    seen = {job.id: replace(job, detail=str(error)) for job in here}
        found = [seen.get(job.id) or self._from_remains(job) for job in jobs]
        if self._record:
            with suppress(OSError):  # state that cannot be written can still be read
                for number, job in ((number, job) for number, job in enumerate(found) if not job.is_active):
                    record_end(self._stack, job)
                    found[number] = self._stack.ledger.read().jobs[job.task][job.id]  # another's record may stand
        return found

    def _ask(self, cluster: Cluster, head: Node, jobs: list[Job]) -> dict[int, Job]:
        from skyiac.executor.connection import Connection
        from skyiac.executor.logs import download_logs

        missing = {node.rank for node in cluster.nodes if node.state != "up"}
        # By id, since an apply may have dropped a job's node from the state by now, or made another at its rank.
        lost = {node for job in jobs for node in job.created.cluster.split("+")} | {node.id for node in cluster.nodes}
        lost -= {node.id for node in cluster.nodes_that_are("up")}
        with Connection(cluster.target, head) as connection:
            if lost and self._record:
                connection.call("lose", nodes=sorted(lost))
            records = {one["id"]: one for one in connection.call("jobs", ids=[job.id for job in jobs])["jobs"]}
            seen = {job.id: self._not_on_the_head(job, cluster) for job in jobs if job.id not in records}
            if self._record and (abandoned := [job.id for job in seen.values() if not job.is_active]):
                connection.call("cancel", jobs=abandoned, reason=_NEVER_ARRIVED, cause=NEVER_ARRIVED)
            for job, record in ((job, records[job.id]) for job in jobs if job.id in records):
                now, ranks = with_record(job, record), {rank["node"] for rank in record["ranks"]}
                if now.is_active and not self._record and missing & ranks:
                    now = replace(now, status="LOST", detail="one of its nodes was lost")
                elif self._record and not now.is_active and record["log_bytes"] <= _KEPT_AT_ONCE_BYTES:
                    with suppress(OSError), self._stack.keep_logs(job) as folder:
                        download_logs(connection, job.id, folder)
                seen[job.id] = _blamed(now, cluster, ranks)
        # A worker whose agent has died gets a new one from any connection.
        absent = {rank for record in records.values() for rank in record["absent"]} - missing
        for node in (node for node in cluster.nodes if node.rank in absent):
            with suppress(SkyiacError):
                Connection(cluster.target, node).close()
        return seen

    def _has_arrived(self, job: Job, cluster: Cluster) -> bool:
        synced = self._stack.ledger.read().synced.get(job.task)
        was_left = synced is not None and synced.serial == job.created.serial
        return not job.created.was_deferred or (was_left and not cluster.has_deferred_job)

    def _not_on_the_head(self, job: Job, cluster: Cluster) -> Job:
        if job.created.was_deferred and cluster.ending:
            return _ended_by(job, replace(cluster.ending, had_started=False))
        if job.created.was_deferred and cluster.has_deferred_job and not cluster.nodes_that_are("gone"):
            wait = cluster.wait
            return replace(
                job, status="PENDING" if wait else "INIT", detail=wait.reason if wait else "", is_deferred=True
            )
        if not self._is_quiet:
            return replace(job, is_deferred=job.created.was_deferred)
        if self._record and job.created.was_deferred and cluster.target.deferred_jobs:
            cluster.target.deferred_jobs.take_back(cluster.nodes)
        return replace(job, status="CANCELLED", detail=_NEVER_ARRIVED, cause=NEVER_ARRIVED)

    def _from_remains(self, job: Job) -> Job:
        head = head_of(job, self.cluster)
        try:
            remains = self.cluster.target.collect(head) if self.cluster and head else None
        except SkyiacError as error:  # out of reach is not lost
            return replace(job, detail=str(error))
        record = read_json(remains.job(job.id).record) if remains else None
        # Whoever removed the nodes may have recorded the end since this survey began.
        recorded = self._stack.ledger.read().jobs.get(job.task, {}).get(job.id, job)
        if not recorded.is_active:
            return recorded
        last_seen = with_record(job, record) if record else job
        logs = remains.job(job.id).logs if remains and head and head.state == "gone" else None
        if self._record and logs and os.path.isdir(logs) and total_bytes(logs) <= _KEPT_AT_ONCE_BYTES:
            with suppress(OSError), self._stack.keep_logs(job) as folder:  # the cluster may drop them at any time
                shutil.copytree(logs, folder, dirs_exist_ok=True)
        ending = self.cluster.ending if self.cluster and head else None
        if not last_seen.is_active:
            return _blamed(last_seen, self.cluster, range(job.created.num_nodes)) if self.cluster else last_seen
        if job.cancelled_by:
            return replace(last_seen, status="CANCELLED", detail=f"cancelled by {job.cancelled_by}")
        is_whole = remains is not None and not os.path.exists(remains.may_lack_jobs)
        if ending and not (is_whole and record and last_seen.started_at is None):
            return _ended_by(last_seen, ending)
        # What a node leaves may lack its oldest jobs.
        if (
            remains
            and is_whole
            and last_seen.started_at is None
            and (record or job.id >= max(remains.job_ids(), default=0))
        ):
            return replace(last_seen, status="CANCELLED", detail="its nodes stopped before it started")
        return replace(last_seen, status="LOST", detail="its nodes stopped or went away while it was under way")
