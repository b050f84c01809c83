"""A plan in a line for each task, and in one for the whole. Both the text and the Markdown view lead with these."""

import json
from collections import Counter
from itertools import takewhile

from skyiac.graph import Operation
from skyiac.names import first_few
from skyiac.plans.model import Change, FieldChange, Plan, TaskPlan
from skyiac.views.reports import nodes_text
from skyiac.views.text import dollars

_ACTIONS: tuple[Operation, ...] = ("create", "update", "replace", "delete")
_NODES = {"create": "new", "start": "started", "update": "updated", "replace": "replaced", "delete": "deleted"}
_SHAPES_THE_NODES = ("num_nodes", "resources.", "config.")
_REPLACES_NOTHING = ("resources.autostop", "resources.job_recovery", "resources.ports", "config.hooks")
_LONGEST_VALUE = 100


def changes_by_task(plan: Plan) -> dict[str, list[Change]]:
    found: dict[str, list[Change]] = {}
    for change in plan.changes:
        found.setdefault(change.task, []).append(change)
    return found


def is_worth_a_line(task: TaskPlan) -> bool:
    return task.has_work or bool(task.edits or task.script_diffs) or task.action == "attach"


def jobs(ids: tuple[int, ...]) -> str:
    return f"job{'s' if ids[1:] else ''} {', '.join(map(str, ids))}"


def values_text(field: FieldChange) -> tuple[str, str]:
    """Long ones start just before they differ."""
    before, after = _whole(field.before), _whole(field.after)
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, before, after)))
    start = same - _LONGEST_VALUE // 4 if max(len(before), len(after)) > _LONGEST_VALUE else 0
    before, after = (f"...{text[start:]}" if start > 3 else text for text in (before, after))
    return _cut(before), _cut(after)


def _whole(value: object) -> str:
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    text = "unset" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\n", "\\n") or '""'


def _cut(text: str) -> str:
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def field_text(field: FieldChange) -> str:
    return f"{field.path}: {' -> '.join(values_text(field))}{'  (forces replacement)' * field.forces_replacement}"


def headline(task: TaskPlan, changes: list[Change], plan: Plan) -> str:
    """Without the task's name."""
    nodes = nodes_text(task.num_nodes, task.placement) + ", spot" * bool(task.placement and task.placement.spot)
    if task.cluster_action != "none":
        nodes += f", {_NODES[task.cluster_action]}"
    if causes := _causes(task, changes, plan):
        nodes += f" because {first_few(causes)}"
    return "; ".join(filter(None, (nodes, _running(task), _job(task), _cost_change(task))))


def _causes(task: TaskPlan, changes: list[Change], plan: Plan) -> list[str]:
    if task.cluster_action == "delete":
        return [] if plan.destroy else ["its job has ended" if task.released else task.reason]
    if task.cluster_action not in ("update", "replace"):
        return []
    edits = [one for one in task.edits if one.path.startswith(_SHAPES_THE_NODES)]
    edits = [one for one in edits if task.cluster_action == "update" or not one.path.startswith(_REPLACES_NOTHING)]
    if task.cluster_action == "replace" and edits[1:]:  # more nodes are seldom why the others must go
        edits = [one for one in edits if one.path != "num_nodes"]
    fields = edits or [one for change in changes for one in change.fields if one.forces_replacement][:1]
    return [f"{one.path.removeprefix('resources.')} {' -> '.join(values_text(one))}" for one in fields]


def _running(task: TaskPlan) -> str:
    if not (ids := task.cancels or task.waits_for):
        return ""
    fate = {"wait": "will be waited for", "refuse": "in the way, without --replace-running"}
    return f"{jobs(ids)} {'are' if ids[1:] else 'is'} running and {fate.get(task.action, 'will be cancelled')}"


def _job(task: TaskPlan) -> str:
    if task.run_identity is None:
        return "" if task.cluster_action == "delete" else task.reason
    after = f" after {first_few(task.after)}" * bool(task.after)
    return f"the job runs{after}" + f" ({task.reason})" * (not task.is_new)


def _cost_change(task: TaskPlan) -> str:
    before, after = task.hourly_usd_before, task.hourly_usd_after
    if before is None or after is None:
        return "price unknown" if task.cluster_action != "none" else ""
    mark = "~" * bool(task.placement and task.placement.is_estimate)
    return f"{mark}{signed(after - before)}/h" if round(after - before, 2) else ""


def signed(amount: float) -> str:
    return f"{'-' if amount < 0 else '+'}{dollars(abs(amount))}"


def counts(plan: Plan) -> str:
    counted = Counter(change.action for change in plan.changes)
    return ", ".join(f"{number:,} to {action}" for action in _ACTIONS if (number := counted[action])) or "no changes"


def cost_change(plan: Plan) -> str:
    cost = plan.cost
    before, after = dollars(cost.hourly_usd_before), dollars(cost.hourly_usd_after)
    unit = "" if cost.hourly_usd_before is cost.hourly_usd_after is None else " an hour"
    text = f"{before}{unit} -> {after}" if cost.hourly_usd_after is None else f"{before} -> {after}{unit}"
    is_bounded = cost.hourly_usd_max == cost.hourly_usd_after
    return text if is_bounded else f"{text}, and at most {dollars(cost.hourly_usd_max)} after failover"


def storage_cost(plan: Plan) -> str:
    """A sentence, or nothing."""
    volumes = sum(one.monthly_usd or 0 for one in plan.storage)
    by_use = any(one.usd_per_gb_month for one in plan.storage)
    is_unknown = any(one.monthly_usd is one.usd_per_gb_month is None for one in plan.storage)
    parts = [f"{dollars(volumes)} a month"] * bool(volumes) + ["what its buckets hold"] * by_use
    parts += ["a part whose price is unknown"] * is_unknown
    return f" Storage{' that stays' * plan.destroy}: {', plus '.join(parts)}." * bool(parts)
