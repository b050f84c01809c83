"""Shows the tasks of a matrix as one, as far as the plan is the same for them."""

from collections.abc import Hashable

from skyiac.names import first_few
from skyiac.plans.model import Plan, TaskPlan

_OF_ITS_OWN = {"name", "sweep", "reason", "waits_for", "cancels"}


def folded(plan: Plan) -> Plan:
    """For the eye only: the totals stay, but a task may now stand for several."""
    alike: dict[Hashable, list[TaskPlan]] = {}
    for task in plan.tasks:
        is_plain = task.sweep is not None and not (task.cancels or task.waits_for)
        key = (task.sweep.name, task.model_dump_json(exclude=_OF_ITS_OWN)) if task.sweep and is_plain else task.name
        alike.setdefault(key, []).append(task)
    names: dict[str, str] = {}
    tasks = []
    for first, *others in alike.values():
        if not (others and first.sweep):
            tasks.append(first)
            continue
        every = [first, *others]
        names |= dict.fromkeys((one.name for one in every), f"each of {first.name} and {len(others):,} more")
        values = "; ".join(one.sweep.values for one in every if one.sweep)
        facts = {
            "name": names[first.name],
            "sweep": first.sweep.model_copy(update={"values": values}),
            "reason": first_few(list(dict.fromkeys(one.reason for one in every))),
        }
        tasks.append(first.model_copy(update=facts))
    changes = (one.model_copy(update={"task": names[one.task]}) if one.task in names else one for one in plan.changes)
    return plan.model_copy(update={"tasks": tuple(tasks), "changes": tuple(changes)}) if names else plan
