"""Puts decisions and steps together as an approval to store and a plan to show."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from skyiac.graph import Graph, Resource, Step
from skyiac.lifecycle import peers
from skyiac.lifecycle.cost import at_most
from skyiac.lifecycle.desired import desired_graph
from skyiac.lifecycle.diff import by_name, settled, steps_to
from skyiac.lifecycle.phase import in_force, phases
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.lifecycle.workloads import workload_named, workload_of
from skyiac.planning.decide import Decision, RunOptions, as_a_group, decide, decide_removal, for_the_controller, held
from skyiac.planning.describe import (
    change_for,
    drift,
    held_quota,
    leaving,
    lost_disks,
    orphan_changes,
    other_source,
    outside_uploads,
    shared_plans,
    task_plan,
)
from skyiac.planning.describe_storage import data_plans, data_risks, holdings
from skyiac.planning.edits import FileEdit, policy_changes
from skyiac.planning.estimate import cost_of, footprints_after
from skyiac.planning.policy import approved_policies, together, unprotected, violations
from skyiac.planning.timers import missing_timers, with_timer
from skyiac.plans.model import Plan, TaskPlan
from skyiac.spec.policy import Policies
from skyiac.state.approval import Approval, ApprovedTask, Intent


@dataclass(frozen=True)
class Draft:
    """An approval that has no serial and no decisions yet, with what its plan must tell the reviewer."""

    project: str
    stack: str
    approval: Approval
    snapshot: StackSnapshot
    """The stack as it was when the tasks were placed."""
    policies: Policies = field(default_factory=dict)
    """All that must hold: the approval's own, and those of --base, which are not stored."""
    revision: str | None = None
    """As given with --base."""
    changed_files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By task: the watched ones, since its latest run."""
    files: Mapping[str, Sequence[FileEdit]] = field(default_factory=dict)
    """By task: all that differ."""
    only_tasks: tuple[str, ...] = ()
    excluded: frozenset[str] = frozenset()
    """Tasks that --target leaves as they were last applied."""
    destroys: bool = False
    """All it does is to remove the targets."""
    notices: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    unasked: tuple[str, ...] = ()
    """Tasks that would run on this machine though nobody named it."""
    orphans: Mapping[str, Sequence[Resource]] = field(default_factory=dict)
    """By task: what an interrupted apply has left in a cloud."""
    may_restart: tuple[str, ...] = ()
    """Tasks whose running jobs a person has agreed to cancel."""
    upgrades: bool = False
    """--upgrade was given, so nodes that exist get today's defaults."""

    @property
    def tasks(self) -> tuple[ApprovedTask, ...]:
        return self.approval.tasks


@dataclass(frozen=True)
class Proposal:
    approval: Approval
    plan: Plan
    graph: Graph
    """What exists once every task has had its turn."""
    settled: Collection[tuple[str, str]]
    """Those of its resources that stay as they are."""


def propose(
    draft: Draft,
    snapshot: StackSnapshot,
    options: RunOptions,
    *,
    offline: bool = False,
    engine_steps: Sequence[Step] | None = None,
) -> Proposal:
    """`engine_steps` is the engine's preview of the proposal's graph. Without it the steps are worked out here."""

    def options_for(name: str) -> RunOptions:
        return replace(options, replace_running=True) if name in draft.may_restart else options

    decisions = _decisions(draft, snapshot, options_for)
    tasks = [_with_intent(task, decisions[task.name].intent, snapshot, options) for task in draft.tasks]
    tasks = [with_timer(task, snapshot, down=options.down, upgrade=draft.upgrades) for task in tasks]
    removals = {name: _removal(name, snapshot, options_for(name)) for name in _removed(draft, snapshot)}
    if draft.destroys:
        removals = {
            name: replace(one, reason="it is destroyed", intent=one.intent.model_copy(update={"discards_output": True}))
            for name, one in removals.items()
        }
    removed = {name: decision.intent for name, decision in removals.items()}
    approval = draft.approval.model_copy(
        update={"serial": snapshot.history.serial + 1, "tasks": tuple(tasks), "removed": removed}
    )
    now = phases(approval, snapshot)
    graph = desired_graph(approval, snapshot, now, left_alone=draft.excluded)
    steps = _with_engine_steps(steps_to(graph, snapshot), engine_steps or ())
    steps_by_task: dict[str, list[Step]] = {}
    steps = [step for step in steps if step.task not in draft.excluded]
    for step in by_name(steps):
        steps_by_task.setdefault(step.task, []).append(step)
    later = {name for name, phase in now.items() if phase.state == "WAITING"}
    later |= {name for name, decision in (decisions | removals).items() if decision.action == "wait"}
    later |= {task.name for task in tasks if not graph.get(task.key) and snapshot.active(task.name)}
    plans = [
        task_plan(
            task, decisions[task.name], steps_by_task.get(task.name, []), snapshot, draft.files.get(task.name, ())
        )
        for task in tasks
    ]
    plans += [leaving(name, decision, snapshot) for name, decision in removals.items()]
    stored = holdings(graph)
    used = {mount.data.group for task in tasks for mount in task.pin.mounts if mount.data}
    shared = (*shared_plans(approval.shared, snapshot), *data_plans(stored, used, snapshot))
    later |= {one.name for one in approval.shared if one.goes_with in later}
    changes = orphan_changes(draft.orphans) + [
        change_for(step, snapshot, is_later=name in later)
        for name in [one.name for one in shared] + [task.name for task in plans]
        for step in steps_by_task.get(name, [])
    ]
    at_stake = data_risks(stored, tasks, changes, snapshot)
    notices, last = [*_notices(draft, snapshot, plans, offline), *at_stake], snapshot.approval
    busy = {plan.name for plan in plans if plan.has_work}
    cautions = (one for task in tasks if task.name in busy for mount in task.pin.mounts for one in mount.warnings)
    footprints = footprints_after(tasks, plans, snapshot)
    broken = violations(draft.policies, [one for one in tasks if not one.intent.excluded], footprints)
    harmed = unprotected(together(draft.policies, approved_policies(last)), draft.stack, plans, changes)
    about_turns = [*held_quota(tasks), *peers.cautions(tasks), *missing_timers(tasks)]
    plan = Plan(
        project=draft.project,
        stack=draft.stack,
        offline=offline,
        destroy=draft.destroys,
        base=draft.revision,
        targets=draft.only_tasks,
        tasks=tuple(plans),
        changes=tuple(changes),
        shared=shared,
        storage=tuple(stored.values()),
        drift=tuple(drift(snapshot)),
        cost=cost_of(tasks, plans, snapshot),
        warnings=(*notices, *draft.warnings, *dict.fromkeys(cautions), *about_turns, *lost_disks(changes)),
        notices=tuple(notices),
        risks=(*at_stake, *lost_disks(changes), *outside_uploads(plans), *draft.notices),
        violations=tuple(harmed if draft.destroys else broken + harmed),
        policy_changes=policy_changes(last.policies, approval.policies) if last else (),
    )
    graph = {name: resources for name, resources in graph.items() if resources}
    return Proposal(approval, plan, graph, settled(graph, steps))


def _decisions(draft: Draft, snapshot: StackSnapshot, options_for: Callable[[str], RunOptions]) -> dict[str, Decision]:
    found: dict[str, Decision] = {}
    so_far = in_force(snapshot) if draft.excluded else {}

    def decided(task: ApprovedTask, **more: bool) -> Decision:
        options = replace(options_for(task.name), **more)
        return decide(task, snapshot, found, options, draft.changed_files.get(task.name, ()))

    others = [task for task in draft.tasks if not workload_of(task).is_system or task.name in draft.excluded]
    for task in others:
        if task.name in draft.excluded:
            found[task.name] = held(task, so_far.get(task.name), was_given_up=task.name in snapshot.history.gave_up)
        else:
            found[task.name] = decided(task)
    found |= as_a_group(others, found, snapshot, partial(decided, rerun=True))
    for task in (task for task in draft.tasks if task.name not in found):
        found[task.name] = for_the_controller(task, others, found, snapshot)
    return found


def _with_intent(task: ApprovedTask, intent: Intent, snapshot: StackSnapshot, options: RunOptions) -> ApprovedTask:
    if intent.excluded:
        return task.model_copy(update={"intent": intent})
    cluster, before = snapshot.clusters.get(task.key), snapshot.approved_task(task.name)
    made_with = {cluster.id: before.placement_of(cluster.id)} if before and cluster and cluster.status != "DOWN" else {}
    release = task.is_ephemeral or (options.down and not workload_of(task).keeps_nodes_for_exec)
    return task.model_copy(
        update={
            "outdated": {key: one for key, one in made_with.items() if not one.is_same_machine(task.pin.placement)},
            "intent": intent.model_copy(update={"release": release, "discards_output": options.down}),
            "max_hourly_usd": at_most(task),
            "job": task.job.model_copy(update={"force_setup": options.rerun_setup}),
        }
    )


def _removed(draft: Draft, snapshot: StackSnapshot) -> list[str]:
    kept = {task.name for task in draft.tasks}
    return [name for name, cluster in snapshot.task_clusters.items() if name not in kept and cluster.existing]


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


def _removal(name: str, snapshot: StackSnapshot, options: RunOptions) -> Decision:
    before = snapshot.approved_task(name)
    return decide_removal(name, workload_named(name).on_removal(before), snapshot, options)


def _notices(draft: Draft, snapshot: StackSnapshot, plans: Sequence[TaskPlan], offline: bool) -> list[str]:
    notices = [*draft.notices, *other_source(draft.stack, draft.approval.source, snapshot)]
    notices += outside_uploads(plans)
    busy = [task.name for task in plans if task.has_work]
    flags_before = snapshot.approval.flags if snapshot.approval else ()
    if busy and (dropped := [flag for flag in flags_before if flag not in draft.approval.flags]):
        notices.append(f"The last `up` had {' '.join(dropped)}, and this plan does not. That is a cause of the change.")
    if unasked := [name for name in draft.unasked if name in busy]:
        notices.append(
            f"No infra is named and no cloud is set up, so the scripts of {', '.join(unasked)} will run here, "
            "on this machine, as you."
        )
    missing = (
        pin.missing_login for task in draft.tasks if task.name in busy for pin in (task.pin, *task.pin.fallbacks)
    )
    notices += filter(None, dict.fromkeys(() if snapshot.revision else missing))
    if snapshot.revision:
        notices.append(
            f"Offline: this compares with the stack as it is in {snapshot.revision}, and not with what runs."
        )
    elif offline:
        notices.append("Offline: this compares with the stored state, and did not ask the engine or any cloud.")
    return notices
