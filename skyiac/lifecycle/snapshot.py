"""All that is known of a stack at one moment."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from skyiac.graph import Resource, is_data, is_shared
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.entries import JobCreated
from skyiac.state.history import History, Job
from skyiac.storage.model import StorageStatus
from skyiac.targets.cluster import Cluster
from skyiac.targets.storage_drivers import storage_status_of


@dataclass(frozen=True)
class StackSnapshot:
    history: History = field(default_factory=History)
    last_approval: Approval | None = None
    clusters: Mapping[str, Cluster] = field(default_factory=dict)
    jobs: Mapping[str, Mapping[int, Job]] = field(default_factory=dict)
    """The ledger's, with what the nodes say of those that it has no end for."""
    revision: str | None = None
    """Set if nothing was observed, and all is as that git revision would have made it."""
    adopted: Sequence[JobCreated] = ()
    """Jobs that only their nodes knew until this moment."""
    at: float = field(default_factory=time.time)
    users_of: Callable[[StorageStatus], Sequence[str]] = field(default=lambda _: (), compare=False, repr=False)
    """The other stacks that use a bucket or a volume. It reads them all, so ask only of data that would go."""

    @property
    def approval(self) -> Approval | None:
        """The one in force."""
        return self.last_approval if self.history.is_live else None

    @property
    def task_clusters(self) -> dict[str, Cluster]:
        return {name: cluster for name, cluster in self.clusters.items() if not is_shared(name)}

    @property
    def in_use(self) -> dict[str, Sequence[Resource]]:
        """What tasks share and others still use. It is kept, whatever the stack says."""
        return {name: cluster.existing for name, cluster in self.clusters.items() if cluster.seen.used_by}

    @property
    def held(self) -> dict[str, StorageStatus]:
        """The stack's buckets and volumes."""
        groups = ((name, cluster.existing) for name, cluster in self.clusters.items() if is_data(name))
        return {name: holding for name, resources in groups if (holding := storage_status_of(name, resources))}

    @property
    def lasting(self) -> dict[str, Sequence[Resource]]:
        """The data that only --delete-data removes."""
        return {name: self.clusters[name].existing for name, holding in self.held.items() if holding.persistent}

    def used_by_others(self, groups: Iterable[str]) -> dict[str, Sequence[str]]:
        """Of these buckets and volumes, those that other stacks use, with their users. They must not be deleted."""
        own = {one.name for one in self.last_approval.shared if one.goes_with} if self.last_approval else set()
        held = self.held
        found = {name: self.users_of(held[name]) for name in groups if name in held and name not in own}
        return {name: users for name, users in found.items() if users}

    def approved_task(self, name: str) -> ApprovedTask | None:
        return self.last_approval.task(name) if self.last_approval else None

    def jobs_of(self, task: str) -> list[Job]:
        return list(self.jobs.get(task, {}).values())

    def active(self, task: str) -> list[Job]:
        return [job for job in self.jobs_of(task) if job.is_active]

    def latest_run(self, task: str) -> Job | None:
        """The last job that `up` made, since the task's story began."""
        job = next((job for job in reversed(self.jobs_of(task)) if job.created.job_kind != "exec"), None)
        return job if job and (job.is_active or job.id > self.history.forgotten.get(task, 0)) else None
