"""What `up` was allowed to do. It holds all that the loop needs, so the loop never reads the task files."""

from typing import Annotated, Any, Literal

from skyiac.graph import GroupKey
from skyiac.names import CONTROLLER
from skyiac.record import Record, stored_as
from skyiac.spec.limits import MAX_WAIT_SECONDS
from skyiac.spec.roles import Membership, Sweep
from skyiac.state.default_timer import IdleDefault, default_timer
from skyiac.state.entries import AutostopRule, Fingerprint
from skyiac.storage.model import Remote
from skyiac.targets.api.placement import PinnedPlacement, Placement, Shared
from skyiac.targets.log_stores.destination import Destination
from skyiac.targets.registry import can_stop
from skyiac.uploads.checkout import Checkout
from skyiac.uploads.upload import Upload

OnChange = Literal["refuse", "wait", "restart"]


class Hook(Record):
    run: str
    """Empty for the last of them, which waits for the task's uploads."""
    events: tuple[str, ...]
    timeout: int


class Recovery(Record):
    leaves_region: bool = True
    most_errors: int = 0
    exit_codes: tuple[int, ...] = ()
    most_time_limits: int = 0
    wait_seconds: int = MAX_WAIT_SECONDS


class Server(Record):
    """Its nodes start it again when it dies. With no port, that is only when it fails."""

    port: int | None = None
    path: str = "/"
    headers: dict[str, str] = {}
    body: str | None = None
    timeout_seconds: float = 0
    interval_seconds: float = 0
    starting_seconds: float = 0
    failing_seconds: float = 0


class JobSpec(Record):
    setup: str | None = None
    run: str | None = None
    envs: dict[str, str] = {}
    secret_names: tuple[str, ...] = ()
    num_nodes: int = 1
    gpus: float = 0
    """On each node."""
    priority: int = 0
    conda: bool = False
    checkout: Checkout | None = None
    setup_key: str = ""
    """A node may skip a setup whose key is that of the last one that succeeded on it. It leaves out the uploads."""
    force_setup: bool = False
    artifacts: tuple[str, ...] = ()
    server: Server | None = None


class Intent(Record):
    """What is to happen to a task this time."""

    pending: Annotated[bool, stored_as("owed")] = False
    """Its job is to be run or, for a task with no `run`, its nodes are to be set up."""
    follows: int | None = None
    """The existing job that stands for the task."""
    task_id: str | None = None
    """The SKYPILOT_TASK_ID to keep."""
    cancels: tuple[int, ...] = ()
    release: bool = False
    """Delete the nodes as soon as the job has ended."""
    discards_output: bool = False
    """The user gave --down, so the nodes go without what the job wrote in its workdir being saved."""
    excluded: Annotated[bool, stored_as("held")] = False
    """--target left it out, so this `up` does nothing to it. Whoever reconciles goes on with it as before."""
    still_pending: Annotated[bool, stored_as("still_owed")] = False
    """It is held, and has yet to get the job that an earlier approval owed it."""


class Replicas(Record):
    """How many copies of a task's nodes may exist at once. The reconciler may move within this range unasked."""

    least: int = 1
    most: int = 1


class ApprovedTask(Record):
    name: str
    after: tuple[str, ...] = ()
    pin: PinnedPlacement
    job: JobSpec
    fingerprint: Fingerprint
    manifest: str
    """Its digest."""
    uploads: tuple[Upload, ...] = ()
    autostop: AutostopRule | None = None
    idle_default: IdleDefault | None = None
    """How far the default timer may go. None while the nodes are those of a release that had no such timer."""
    max_minutes: int | None = None
    """From the start of its nodes until they are deleted."""
    hooks: tuple[Hook, ...] = ()
    drain_minutes: int = 0
    """How long its uploads and artifacts may take at the end."""
    staging_object: Annotated[Remote | None, stored_as("detour")] = None
    """The object for uploads that are too large to wait with queued nodes."""
    log_store: Destination | None = None
    log_limits: dict[str, int] = {}
    """Those of `agent.retention.Limits` that are set."""
    ports: tuple[str, ...] = ()
    on_change: OnChange = "refuse"
    recovery: Recovery | None = None
    sweep: Sweep | None = None
    membership: Membership | None = None
    is_ephemeral: Annotated[bool, stored_as("is_released")] = False
    """Its nodes are to go with its job, even without --down."""
    labels: tuple[str, ...] = ()
    """The keys that all of its alternatives give a value."""
    written: dict[str, str] = {}
    """Its fields by dotted path, for the next plan to compare with."""
    replicas: Replicas = Replicas.model_construct()
    max_hourly_usd: float | None = None
    """The price ceiling: the most that the plan said all replicas together could cost. None means unknown."""
    intent: Intent = Intent.model_construct()
    outdated: dict[str, Placement] = {}
    """By their cluster's id: nodes that were made for an earlier pin, and stand until the task next runs."""

    @property
    def key(self) -> GroupKey:
        """The resource group of the task's first replica."""
        return GroupKey.of_task(self.name)

    @property
    def is_dev_box(self) -> bool:
        return not self.job.run

    @property
    def limiting_sweep(self) -> Sweep | None:
        """One that bounds how many have nodes at once, as it cannot if they keep them."""
        return self.sweep if self.is_ephemeral else None

    def placement_of(self, cluster: str) -> Placement:
        return self.outdated.get(cluster, self.pin.placement)

    def at(self, pin: PinnedPlacement) -> "ApprovedTask":
        """With another of its placements, and the default timer that suits the nodes there."""
        job = self.job.model_copy(update={"gpus": sum(pin.placement.gpus.values())})
        return self.model_copy(update={"pin": pin, "job": job}).with_default_timer(can_stop=can_stop(pin))

    def with_default_timer(self, *, can_stop: bool) -> "ApprovedTask":
        """A timer that the task or a person has set stays."""
        if self.autostop and not self.autostop.is_default:
            return self
        return self.model_copy(update={"autostop": default_timer(self.idle_default or "off", can_stop=can_stop)})


class Approval(Record):
    format_version: int = 1
    serial: int
    source: str
    """The file that was applied, relative to the project where it lies within."""
    base: str
    """Where its relative paths started, likewise."""
    own_name: str
    """The name that the file gave, which differs from the stack's if --stack was used."""
    own_files: tuple[str, ...] = ()
    """The stack's own YAML, which is never uploaded."""
    variable_files: tuple[str, ...] = ()
    """Every env file and secret file that the stack was ever given. They stay out even of a plan without them."""
    flags: tuple[str, ...] = ()
    tasks: tuple[ApprovedTask, ...]
    """Each after those that it waits for."""
    shared: tuple[Shared, ...] = ()
    policies: dict[str, dict[str, Any]] = {}
    """By where each is written. Plain data, so that reading an approval loads no parser."""
    retries_until_up: bool = False
    removed: dict[str, Intent] = {}
    """Tasks that have left the stack, and whose nodes are to go."""

    @property
    def controller(self) -> ApprovedTask | None:
        return self.task(CONTROLLER)

    @property
    def user_tasks(self) -> list[ApprovedTask]:
        return [task for task in self.tasks if task.name != CONTROLLER]

    def task(self, name: str) -> ApprovedTask | None:
        return next((task for task in self.tasks if task.name == name), None)
