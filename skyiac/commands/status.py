"""How stacks stand. It does not load the engine, and waits for no lock."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal

from skyiac.commands.other_projects import OtherStack, other_stacks
from skyiac.errors import SkyiacError
from skyiac.graph import is_data, is_shared
from skyiac.lifecycle.phase import State, TaskPhase, in_force
from skyiac.lifecycle.saving import why_held
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import printable
from skyiac.observe.reports import JobReport, endpoints_of
from skyiac.observe.snapshot import survey
from skyiac.planner.folder_stacks import goes_by_its_name, stacks_of
from skyiac.planner.lookup import Reference, open_stack, task_names
from skyiac.record import Record
from skyiac.spec.project import find_project
from skyiac.state.backend import Backend
from skyiac.state.entries import AFTER_THE_JOB, AutostopRule
from skyiac.state.stack import StackState
from skyiac.storage.model import StorageStatus
from skyiac.targets.api.target import Placement
from skyiac.targets.storage_drivers import core_of, driver_for


class NodeStatus(Record):
    name: str
    rank: int
    address: str
    status: str


class TaskStatus(Record):
    name: str
    status: Literal["UP", "STOPPED", "INIT", "DOWN", "PENDING"]
    """Of its nodes. PENDING: they have not been made yet, or are queued or starting."""
    detail: str
    """Why they are not up."""
    held_because: str | None = None
    """Why its nodes have not been deleted though their time has come: they have output that could not be saved."""
    state: State | None
    """Of the task as a whole, under the plan in force."""
    state_reason: str
    num_nodes: int
    placement: Placement | None
    nodes: list[NodeStatus]
    endpoints: list[str]
    ports: list[str]
    private_ports: list[str] = []
    """Those of `ports` that have no address outside the stack."""
    autostop: AutostopRule | None
    jobs: list[JobReport]
    """Oldest first."""


class StackStatus(Record):
    name: str
    source: str | None
    folder: str | None = None
    """Where its file is, for a stack that was started outside a project and in another folder than the current one."""
    destroyed: bool
    locked_by: str | None
    tasks: list[TaskStatus]
    shared: list[str]
    """What the stack has made beside its tasks' nodes, such as queue:NAME."""
    storage: list[StorageStatus] = []
    """Its buckets and volumes, which a destroyed stack may still have."""


class Status(Record):
    format_version: int = 1
    project: str
    stacks: list[StackStatus]
    errors: list[str] = []
    """Of the stacks that could not be read. One such must not hide the others, whose nodes may be billing."""
    elsewhere: list[OtherStack] = []
    """The stacks of other projects that still have nodes or data. Empty if a stack was named."""


def status(stack: Reference | None = None) -> Status:
    """One stack or task, or every stack of the project that has not been destroyed or still holds data."""
    if stack is not None:
        state, task = open_stack(stack)
        return Status(project=state.project.name, stacks=[_stack_status(state, task)])
    project = find_project()
    backend = Backend.of(project)
    stacks, errors, states = [], [], stacks_of(project, backend)
    names = Counter(state.name for state in states)
    states = [state for state in states if names[state.name] == 1 or goes_by_its_name(state, project, backend)]
    for state in states:
        try:
            if state.exists and ((history := state.ledger.read()).keeps_data or not history.is_destroyed):
                stacks.append(_stack_status(state, None))
        except SkyiacError as error:
            errors.append(str(error))
    return Status(project=project.name, stacks=stacks, errors=errors, elsewhere=other_stacks(backend, states))


def _stack_status(state: StackState, task: str | None) -> StackStatus:
    snapshot = survey(state, record=True)
    now = in_force(snapshot)
    folder = None if state.project.is_declared else state.project.stack_folder
    return StackStatus(
        name=state.name,
        source=snapshot.last_approval.source if snapshot.last_approval else None,
        folder=printable(str(folder)) if folder and folder != Path.cwd() else None,
        destroyed=snapshot.history.is_destroyed,
        locked_by=state.lock_holder(),
        tasks=[
            _task_status(name, now.get(name), snapshot)
            for name in task_names(state, snapshot, task, with_controller=True)
        ],
        shared=[
            name
            for name, cluster in snapshot.clusters.items()
            if is_shared(name) and not is_data(name) and cluster.existing
        ],
        storage=[_measured(name, holding, snapshot) for name, holding in snapshot.held.items()],
    )


def _measured(group: str, holding: StorageStatus, snapshot: StackSnapshot) -> StorageStatus:
    """A bucket that cannot be listed has an unknown price."""
    core, counted = core_of(group, snapshot.clusters[group].existing), None
    with suppress(SkyiacError, OSError):
        counted = driver_for(holding.store).bytes_in(core) if core else None
    if counted is None:
        return holding
    gigabytes, rate = counted[0] / 2**30, holding.usd_per_gb_month
    monthly = holding.monthly_usd if rate is None else round(gigabytes * rate, 4)
    return holding.model_copy(update={"gigabytes": gigabytes, "is_lower_bound": not counted[1], "monthly_usd": monthly})


def _task_status(name: str, phase: TaskPhase | None, snapshot: StackSnapshot) -> TaskStatus:
    approved, cluster = snapshot.approved_task(name), snapshot.clusters.get(name)
    nodes = cluster.nodes_left if cluster else []
    told = snapshot.history.configured.get(name)
    is_pending = phase is not None and phase.is_pending and not nodes
    is_up = cluster is not None and cluster.status == "UP"
    held_because = why_held(name, snapshot)
    timer = told.autostop if told and is_up else None
    if held_because and timer and (timer.is_default or timer == AFTER_THE_JOB):
        timer = None  # skyiac's own timers never delete held nodes
    endpoints = endpoints_of(approved, cluster) if approved and cluster and is_up else []
    if approved and approved.is_dev_box and phase and phase.state == "SUCCEEDED":
        phase = None  # there is no job to speak of
    return TaskStatus(
        name=name,
        status="PENDING" if is_pending else cluster.status if cluster else "DOWN",
        detail=why.reason if (why := cluster and (cluster.wait or cluster.ending)) else "",
        held_because=held_because,
        state=phase.state if phase else None,
        state_reason=phase.reason if phase else "",
        num_nodes=len(nodes) or (approved.job.num_nodes if approved else 0),
        placement=approved.placement_of(cluster.id if cluster and nodes else "") if approved else None,
        nodes=[
            NodeStatus(name=node.name, rank=node.rank, address=node.address, status=node.state.upper())
            for node in nodes
        ],
        endpoints=endpoints,
        ports=list(approved.ports) if approved else [],
        private_ports=list(approved.pin.private_ports) if approved else [],
        autostop=timer,
        jobs=list(map(JobReport.of, snapshot.jobs_of(name))),
    )
