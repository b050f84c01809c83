"""The nodes that a stack will have once a plan is applied, and what they will cost."""

from collections.abc import Sequence
from itertools import zip_longest

from skyiac.lifecycle.cost import at_most, at_once, hourly_now, total
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.planning.describe import asks_for_other_machines
from skyiac.planning.policy import Footprint, footprint_now
from skyiac.plans.model import Cost, TaskPlan
from skyiac.state.approval import ApprovedTask


def cost_of(tasks: Sequence[ApprovedTask], plans: Sequence[TaskPlan], snapshot: StackSnapshot) -> Cost:
    most = [
        at_most(task) if _gets_nodes(plan) else plan.hourly_usd_after for task, plan in zip(tasks, plans, strict=False)
    ]
    sweeps = [task.limiting_sweep for task in tasks]
    after = total(at_once(zip_longest(sweeps, (plan.hourly_usd_after for plan in plans))))
    highest = total(at_once(zip(sweeps, most, strict=True)))
    return Cost(hourly_usd_before=hourly_now(snapshot), hourly_usd_after=after, hourly_usd_max=highest)


def footprints_after(
    tasks: Sequence[ApprovedTask], plans: Sequence[TaskPlan], snapshot: StackSnapshot
) -> dict[str, Footprint]:
    found = {}
    for task, plan in (pair for pair in zip(tasks, plans, strict=False) if pair[1].cluster_action != "delete"):
        now = found[task.name] = footprint_now(task.name, snapshot)
        if task.intent.pending:
            places = [plan.placement, *(plan.fallbacks if _gets_nodes(plan) else ())]
            found[task.name] = Footprint(places, task.job.num_nodes * task.replicas.most, sweep=task.limiting_sweep)
        elif asks_for_other_machines(task, snapshot):  # this is the only review that they will get
            found[task.name] = Footprint([plan.placement, *(now.places if now.running else ())], task.job.num_nodes)
    return found


def _gets_nodes(plan: TaskPlan) -> bool:
    return plan.cluster_action in ("create", "replace")
