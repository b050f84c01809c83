"""What each stack has run up, from the ledger."""

import time

from skyiac.errors import SkyiacError
from skyiac.lifecycle.cost import total
from skyiac.observe.snapshot import observe_nodes
from skyiac.planner.folder_stacks import stacks_of
from skyiac.planner.lookup import Reference, open_stack
from skyiac.reconciler.record import record_node_changes
from skyiac.record import Record
from skyiac.spec.project import find_project
from skyiac.state.backend import Backend
from skyiac.state.stack import StackState


class TaskCost(Record):
    name: str
    node_hours: float
    usd: float | None
    """So far, at the planned prices, with disks. None is unknown."""
    is_estimate: bool
    hourly_usd: float | None
    """Now."""


class StackCost(Record):
    name: str
    destroyed: bool
    tasks: list[TaskCost]


class CostReport(Record):
    format_version: int = 1
    project: str
    stacks: list[StackCost]
    usd: float | None
    hourly_usd: float | None
    warnings: list[str] = []


def cost(stack: Reference | None = None) -> CostReport:
    """One stack or task, or every stack of the project, the destroyed ones too."""
    task = None
    if stack is None:
        project = find_project()
        states = stacks_of(project, Backend.of(project))
    else:
        state, task = open_stack(stack)
        project, states = state.project, [state]
    warnings: list[str] = []
    stacks = [_stack_cost(state, task, warnings) for state in states if state.exists]
    tasks = [one for each in stacks for one in each.tasks]
    return CostReport(
        project=project.name,
        stacks=stacks,
        usd=total(one.usd for one in tasks),
        hourly_usd=total(one.hourly_usd for one in tasks),
        warnings=warnings,
    )


def _stack_cost(state: StackState, only: str | None, warnings: list[str]) -> StackCost:
    try:
        # A target may not say when a node went. The time is fixed here, or the node's cost would grow with each call.
        if (snapshot := observe_nodes(state)).was_unlocked:
            record_node_changes(state, snapshot)
    except SkyiacError as error:
        warnings.append(f"The nodes of {state.name} are counted as they were last seen. {error}")
    history, now = state.ledger.read(), time.time()
    meters = {name: meter.read_at(now) for name, meter in history.meters.items() if only in (None, name)}
    tasks = [
        TaskCost(
            name=name,
            node_hours=round(meter.node_seconds / 3600, 4),
            usd=None if meter.usd is None else round(meter.usd, 4),
            is_estimate=meter.is_estimate,
            hourly_usd=meter.latest.hourly_usd,
        )
        for name, meter in meters.items()
    ]
    return StackCost(name=state.name, destroyed=history.is_destroyed, tasks=tasks)
