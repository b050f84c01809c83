"""Puts decisions and steps together as an approval to store and a plan to show."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from skyiac.graph import Resource, Step
from skyiac.infra.target import Shared
from skyiac.names import CONTROLLER
from skyiac.planning import peers
from skyiac.planning.decide import Decision, RunOptions, decide, decide_removal
from skyiac.planning.describe import (
    change_for,
    drift,
    held_quota,
    leaving,
    lost_disks,
    other_source,
    outside_uploads,
    shared_plans,
    stray_changes,
    task_plan,
)
from skyiac.planning.desired import is_needed
from skyiac.planning.diff import by_name, keeps_the_nodes, settled, steps_for, steps_to
from skyiac.planning.edits import FileEdit, policy_changes
from skyiac.planning.model import Plan, TaskPlan
from skyiac.planning.outlook import cost_of, footprints_after
from skyiac.planning.policy import approved_policies, as_data, together, unprotected, violations
from skyiac.planning.saving import is_save_due, why_held
from skyiac.planning.situation import Situation
from skyiac.planning.standing import in_force, standings
from skyiac.planning.storage import data_plans, data_risks, holdings
from skyiac.planning.timers import missing_timers, with_timer
from skyiac.planning.together import as_a_group, for_the_controller, held
from skyiac.spec.policy import Policies
from skyiac.state.approval import Approval, ApprovedTask, Intent


@dataclass(frozen=True)
class Draft:
    """A stack's input, read and placed, before it meets what exists."""

    project: str
    stack: str
    source: str
    base: str
    own_name: str
    own_files: tuple[str, ...]
    variable_files: tuple[str, ...]
    flags: tuple[str, ...]
    tasks: tuple[ApprovedTask, ...]
    shared: tuple[Shared, ...] = ()
    policies: Policies = field(default_factory=dict)
    base_policies: Policies = field(default_factory=dict)
    """Those of --base. They hold too, but are not stored."""
    revision: str | None = None
    """As given with --base."""
    changed_files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By task: the watched ones, since its latest run."""
    files: Mapping[str, Sequence[FileEdit]] = field(default_factory=dict)
    """By task: all that differ."""
    targets: tuple[str, ...] = ()
    held: frozenset[str] = frozenset()
    """Tasks that --target leaves as they were last applied."""
    destroys: bool = False
    """All it does is to remove the targets."""
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    unasked: tuple[str, ...] = ()
    """Tasks that would run on this machine though nobody named it."""
    strays: Mapping[str, Sequence[Resource]] = field(default_factory=dict)
    """By task: what an interrupted apply has left in a cloud."""
    may_restart: tuple[str, ...] = ()
    """Tasks whose running jobs a person has agreed to cancel."""
    upgrades: bool = False
    """--upgrade was given, so nodes that exist get today's defaults."""


@dataclass(frozen=True)
class Proposal:
    approval: Approval
    plan: Plan
    graph: Mapping[str, Sequence[Resource]]
    """What exists once every task has had its turn."""
    settled: Collection[tuple[str, str]]
    """Those of its resources that stay as they are."""


def propose(
    draft: Draft,
    situation: Situation,
    options: RunOptions,
    *,
    offline: bool = False,
    engine_steps: Sequence[Step] | None = None,
) -> Proposal:
    """`engine_steps` is the engine's preview of the proposal's graph. Without it the steps are worked out here."""

    def options_for(name: str) -> RunOptions:
        return replace(options, replace_running=True) if name in draft.may_restart else options

    decisions = _decisions(draft, situation, options_for)
    policies = together(draft.policies, draft.base_policies)
    tasks = [_with_intent(task, decisions[task.name].intent, situation, options) for task in draft.tasks]
    tasks = [with_timer(task, situation, down=options.down, upgrade=draft.upgrades) for task in tasks]
    removals = {name: _removal(name, situation, options_for(name)) for name in _removed(draft, situation)}
    if draft.destroys:
        removals = {
            name: replace(one, reason="it is destroyed", intent=one.intent.model_copy(update={"discards_output": True}))
            for name, one in removals.items()
        }
    approval = approval_of(draft, situation.history.serial + 1, tasks, removals)
    graph: dict[str, Sequence[Resource]] = {task.name: _final_resources(task, situation) for task in tasks}
    graph |= situation.in_use | situation.lasting
    graph |= {one.name: one.resources for one in draft.shared if is_needed(one, graph)}
    steps = _with_engine_steps(steps_to(graph, situation), engine_steps or ())
    steps_by_task: dict[str, list[Step]] = {}
    steps = [step for step in steps if step.task not in draft.held]
    for step in by_name(steps):
        steps_by_task.setdefault(step.task, []).append(step)
    later = {name for name, standing in standings(approval, situation).items() if standing.state == "WAITING"}
    later |= {name for name, decision in (decisions | removals).items() if decision.action == "wait"}
    later |= {task.name for task in tasks if not graph[task.name] and situation.active(task.name)}
    plans = [
        task_plan(
            task, decisions[task.name], steps_by_task.get(task.name, []), situation, draft.files.get(task.name, ())
        )
        for task in tasks
    ]
    plans += [leaving(name, decision, situation) for name, decision in removals.items()]
    stored = holdings(graph)
    used = {mount.data.group for task in tasks for mount in task.pin.mounts if mount.data}
    shared = (*shared_plans(draft.shared, situation), *data_plans(stored, used, situation))
    later |= {one.name for one in draft.shared if one.goes_with in later}
    changes = stray_changes(draft.strays) + [
        change_for(step, situation, is_later=name in later)
        for name in [one.name for one in shared] + [task.name for task in plans]
        for step in steps_by_task.get(name, [])
    ]
    at_stake = data_risks(stored, tasks, changes, situation)
    notices, last = [*_notices(draft, situation, plans, offline), *at_stake], situation.approval
    busy = {plan.name for plan in plans if plan.has_work}
    cautions = (one for task in tasks if task.name in busy for mount in task.pin.mounts for one in mount.warnings)
    footprints = footprints_after(tasks, plans, situation)
    broken = violations(policies, [one for one in tasks if not one.intent.held], footprints)
    harmed = unprotected(together(policies, approved_policies(last)), draft.stack, plans, changes)
    about_turns = [*held_quota(tasks), *peers.cautions(tasks), *missing_timers(tasks)]
    plan = Plan(
        project=draft.project,
        stack=draft.stack,
        offline=offline,
        destroy=draft.destroys,
        base=draft.revision,
        targets=draft.targets,
        tasks=tuple(plans),
        changes=tuple(changes),
        shared=shared,
        storage=tuple(stored.values()),
        drift=tuple(drift(situation)),
        cost=cost_of(tasks, plans, situation),
        warnings=(*notices, *draft.warnings, *dict.fromkeys(cautions), *about_turns, *lost_disks(changes)),
        notices=tuple(notices),
        risks=(*at_stake, *lost_disks(changes), *outside_uploads(plans), *draft.notices),
        violations=tuple(harmed if draft.destroys else broken + harmed),
        policy_changes=policy_changes(last.policies, approval.policies) if last else (),
    )
    graph = {name: resources for name, resources in graph.items() if resources}
    return Proposal(approval, plan, graph, settled(graph, steps))


def approval_of(draft: Draft, serial: int, tasks: Sequence[ApprovedTask], removals: Mapping[str, Decision]) -> Approval:
    return Approval(
        serial=serial,
        source=draft.source,
        base=draft.base,
        own_name=draft.own_name,
        own_files=draft.own_files,
        variable_files=draft.variable_files,
        flags=draft.flags,
        tasks=tuple(tasks),
        shared=draft.shared,
        policies=as_data(draft.policies),
        removed={name: decision.intent for name, decision in removals.items()},
    )


def _decisions(draft: Draft, situation: Situation, options_for: Callable[[str], RunOptions]) -> dict[str, Decision]:
    found: dict[str, Decision] = {}
    so_far = in_force(situation) if draft.held else {}

    def decided(task: ApprovedTask, **more: bool) -> Decision:
        options = replace(options_for(task.name), **more)
        return decide(task, situation, found, options, draft.changed_files.get(task.name, ()))

    others = [task for task in draft.tasks if task.name != CONTROLLER or task.name in draft.held]
    for task in others:
        if task.name in draft.held:
            found[task.name] = held(task, so_far.get(task.name), was_given_up=task.name in situation.history.gave_up)
        else:
            found[task.name] = decided(task)
    found |= as_a_group(others, found, situation, partial(decided, rerun=True))
    for task in (task for task in draft.tasks if task.name not in found):
        found[task.name] = for_the_controller(task, others, found, situation)
    return found


def _with_intent(task: ApprovedTask, intent: Intent, situation: Situation, options: RunOptions) -> ApprovedTask:
    if intent.held:
        return task.model_copy(update={"intent": intent})
    cluster, before = situation.clusters.get(task.name), situation.approved_task(task.name)
    made_with = {cluster.id: before.placement_of(cluster.id)} if before and cluster and cluster.status != "DOWN" else {}
    release = task.is_released or (options.down and not task.is_dev_box)
    return task.model_copy(
        update={
            "outdated": {key: one for key, one in made_with.items() if not one.is_same_machine(task.pin.placement)},
            "intent": intent.model_copy(update={"release": release, "discards_output": options.down}),
            "job": task.job.model_copy(update={"force_setup": options.rerun_setup}),
        }
    )


def _removed(draft: Draft, situation: Situation) -> list[str]:
    kept = {task.name for task in draft.tasks}
    return [name for name, cluster in situation.task_clusters.items() if name not in kept and cluster.existing]


def _with_engine_steps(own: list[Step], engines: Sequence[Step]) -> list[Step]:
    """The provider has the last word on what a change takes. Only skyiac knows of nodes that have ended."""
    steps = {step.resource.key: step for step in own}
    for step in engines:
        mine = steps.get(step.resource.key)
        if mine and (mine.operation, step.operation) == ("update", "replace"):
            steps[step.resource.key] = mine.model_copy(update={"operation": "replace"})
        elif mine is None and step.operation != "delete":
            steps[step.resource.key] = step
    return list(steps.values())


def _removal(name: str, situation: Situation, options: RunOptions) -> Decision:
    before = situation.approved_task(name)
    on_change = "restart" if name == CONTROLLER else before.on_change if before else "refuse"
    return decide_removal(name, on_change, situation, options)


def _final_resources(task: ApprovedTask, situation: Situation) -> Sequence[Resource]:
    """Must agree with `desired`, which gets there one pass at a time."""
    cluster = situation.clusters.get(task.name)
    if task.intent.owed:
        return task.pin.resources
    if task.intent.held:
        return cluster.existing if cluster else ()
    is_running = any(job.id == task.intent.follows for job in situation.active(task.name))
    if cluster is None:
        return ()
    if task.intent.release and not is_running and not situation.revision:
        return cluster.existing if why_held(task.name, situation) and not is_save_due(task, cluster, situation) else ()
    is_kept = cluster.status in ("UP", "PENDING") and keeps_the_nodes(steps_for(task.name, task.pin.resources, cluster))
    return task.pin.resources if is_kept else cluster.existing


def _notices(draft: Draft, situation: Situation, plans: Sequence[TaskPlan], offline: bool) -> list[str]:
    notices = [*draft.notices, *other_source(draft.stack, draft.source, situation)]
    notices += outside_uploads(plans)
    busy = [task.name for task in plans if task.has_work]
    flags_before = situation.approval.flags if situation.approval else ()
    if busy and (dropped := [flag for flag in flags_before if flag not in draft.flags]):
        notices.append(f"The last `up` had {' '.join(dropped)}, and this plan does not. That is a cause of the change.")
    if unasked := [name for name in draft.unasked if name in busy]:
        notices.append(
            f"No infra is named and no cloud is set up, so the scripts of {', '.join(unasked)} will run here, "
            "on this machine, as you."
        )
    missing = (
        pin.missing_login for task in draft.tasks if task.name in busy for pin in (task.pin, *task.pin.fallbacks)
    )
    notices += filter(None, dict.fromkeys(() if situation.revision else missing))
    if situation.revision:
        notices.append(
            f"Offline: this compares with the stack as it is in {situation.revision}, and not with what runs."
        )
    elif offline:
        notices.append("Offline: this compares with the stored state, and did not ask the engine or any cloud.")
    return notices
