"""The kinds of entry in the ledger."""

import time
from typing import Annotated, Literal, get_args

from pydantic import Field

from skyiac.names import who
from skyiac.record import Record, stored_as
from skyiac.storage.model import Mount, Remote
from skyiac.targets.api.placement import PinnedPlacement, Placement

JobKind = Literal["run", "setup", "exec"]
"""`setup` readies a task that has no `run`."""

JobStatus = Literal[
    "INIT", "PENDING", "SETTING_UP", "RUNNING", "SUCCEEDED", "FAILED", "FAILED_SETUP", "CANCELLED", "LOST"
]

GivenUp = Literal["NO_RESOURCES", "FAILED_PROVISION", "CANCELLED"]

NEVER_ARRIVED, UNPLACED, GROUP_ENDED, TIME_LIMIT = "never_arrived", "unplaced", "group_ended", "time_limit"
"""Causes of a job's end, beside those of its nodes' (`infra.nodes.Cause`), `crash_loop` and `never_ready`."""


class Fingerprint(Record):
    """What makes a job the same job, as a digest for each part, so that a change can be named."""

    version: int = 1
    parts: dict[str, str]


class AutostopRule(Record):
    idle_minutes: int
    down: bool = False
    wait_for: str = "jobs_and_ssh"
    by_hand: bool = False
    """Set with `skyiac autostop`, so it stands until the task has a rule of its own."""
    is_default: bool = False
    """The task has no `autostop`, so this rule is skyiac's. It never deletes nodes whose output is not saved."""

    def describe(self) -> str:
        idle = "" if self.wait_for == "none" else " idle"
        return f"{'are deleted' if self.down else 'stop'} after {self.idle_minutes} min{idle}"


AFTER_THE_JOB = AutostopRule.model_construct(idle_minutes=1, down=True, wait_for="jobs")
"""For nodes that are released, should no client be there to delete them."""


class _Entry(Record):
    format_version: int = 1
    at: float = Field(default_factory=time.time)
    by: str = Field(default_factory=who)


class Approved(_Entry):
    kind: Literal["approved"] = "approved"
    serial: int


class DestroyRequested(_Entry):
    kind: Literal["destroy_requested"] = "destroy_requested"


class Destroyed(_Entry):
    kind: Literal["destroyed"] = "destroyed"
    keeps_data: bool = False


class DisksUsed(_Entry):
    """From here on they are never formatted."""

    kind: Literal["disks_used"] = "disks_used"
    disks: tuple[str, ...]


class TaskRemoved(_Entry):
    kind: Literal["task_removed"] = "task_removed"
    task: str


class NodesChanged(_Entry):
    """With these, the time that nodes were up can be added up after they have gone."""

    kind: Literal["nodes_changed"] = "nodes_changed"
    task: str
    up: int
    stopped: int = 0
    hourly_usd: float | None = None
    """Of them all, from then on. None is unknown."""
    placement: Placement | None = None
    since: float | None = None
    """When it happened, if that is known to be earlier than when it was seen."""


class Moved(_Entry):
    """A task now has one of its fallbacks, in place of the pin in the approval."""

    kind: Literal["moved"] = "moved"
    task: str
    serial: int
    pin: PinnedPlacement
    reason: str


class Recovering(_Entry):
    """A job runs on none of its nodes any more, unless on those to discard. So another attempt may follow."""

    kind: Literal["recovering"] = "recovering"
    task: str
    job: int
    reason: str
    discard: tuple[str, ...] = ()
    """The ids of nodes that must be deleted first."""


class FailedAttempt(_Entry):
    """A task did not get its nodes or its job, and is to be tried again."""

    kind: Literal["set_back"] = "set_back"
    task: str
    reason: str
    lacks_machines: bool


class GaveUp(_Entry):
    """Nothing more is started for a task, until the next approval."""

    kind: Literal["gave_up"] = "gave_up"
    task: str
    serial: int
    state: GivenUp
    reason: str


class Watching(_Entry):
    """The controller has reached the state and the nodes."""

    kind: Literal["watching"] = "watching"
    job: int


class Configured(_Entry):
    kind: Literal["configured"] = "configured"
    task: str
    cluster: str
    serial: int
    settings: str
    """A digest of what the nodes were told."""
    autostop: AutostopRule | None
    peers: dict[str, str] = {}
    """The addresses of its group's nodes, by name."""
    capabilities: tuple[str, ...] = ()
    """What all of the nodes' agents were seen to be able to do."""


class Synced(_Entry):
    kind: Literal["synced"] = "synced"
    task: str
    cluster: str
    serial: int
    manifest: str
    """Its digest, or empty once `exec` has sent other files, or if they had to wait for a job."""
    staging_object: Annotated[Remote | None, stored_as("detour")] = None
    """The object through which they went."""


class JobCreated(_Entry):
    kind: Literal["job_created"] = "job_created"
    task: str
    job: int
    job_kind: JobKind
    name: str
    task_id: str
    head: str
    """The id of the node that has the job."""
    cluster: str
    num_nodes: int
    gpus: float = 0
    priority: int = 0
    serial: int | None = None
    """Of the approval that asked for it."""
    fingerprint: Fingerprint | None = None
    manifest: str | None = None
    after: dict[str, int] = {}
    """The runs that it came after."""
    was_deferred: Annotated[bool, stored_as("in_parcel")] = False
    """It was left for nodes that had not started."""
    artifacts: tuple[str, ...] = ()
    artifact_store: Annotated[Mount | None, stored_as("shelf")] = None
    """Where its artifacts go."""
    first_attempt: int | None = None
    """For a later attempt: the job with which the run began."""
    attempt: int = 1
    where: str = ""
    uid: str = ""
    """Tells it from a job with the same id, as there may be after the state has been restored from a backup."""
    has_storage: bool = True
    """Its task said where its results go."""


class CancelRequested(_Entry):
    kind: Literal["cancel_requested"] = "cancel_requested"
    task: str
    job: int


class JobEnded(_Entry):
    kind: Literal["job_ended"] = "job_ended"
    task: str
    job: int
    status: JobStatus
    exit_code: int | None = None
    detail: str = ""
    cause: str | None = None
    started_at: float | None = None
    ended_at: float | None = None
    lost_nodes: tuple[str, ...] = ()
    saves: bool = False
    unsaved: str | None = None
    unmatched: tuple[str, ...] = ()
    links_out: bool = False
    notes: tuple[str, ...] = ()


class OutputSaved(_Entry):
    """What a task's jobs wrote in the workdir has been saved, unless there was a problem. Its nodes then stay."""

    kind: Literal["output_saved"] = "output_saved"
    task: str
    job: int
    """The last one that had run."""
    problem: str | None = None


Entry = Annotated[
    Approved
    | DestroyRequested
    | Destroyed
    | DisksUsed
    | TaskRemoved
    | NodesChanged
    | Moved
    | Recovering
    | FailedAttempt
    | GaveUp
    | Watching
    | Configured
    | Synced
    | JobCreated
    | CancelRequested
    | JobEnded
    | OutputSaved,
    Field(discriminator="kind"),
]

ENTRY_KINDS = frozenset(model.model_fields["kind"].default for model in get_args(get_args(Entry)[0]))
