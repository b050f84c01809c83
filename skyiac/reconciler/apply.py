"""Changes resources through the engine, with all that must come before and after."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from skyiac.engine.failure import EngineError
from skyiac.engine.guard import check_run, not_in_the_plan
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Warned
from skyiac.graph import Graph, GroupKey, Key, Resource, Step
from skyiac.lifecycle.cost import is_within_ceiling
from skyiac.lifecycle.diff import settled
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.observe.orphans import find_orphans
from skyiac.planning.describe_storage import kept_for_others
from skyiac.reconciler.locked_stack import LockedStack
from skyiac.reconciler.nodes import wind_down
from skyiac.state.stack import StackState
from skyiac.targets.registry import is_node, target_of, targets_on_this_machine
from skyiac.targets.storage_drivers import core_of

WhileEngineRuns = Callable[[], AbstractContextManager[Callable[[], object]]]
"""Makes a block that lasts as long as the engine's run. What the block yields is called on Ctrl-C."""


def apply(
    locked: LockedStack,
    graph: Graph,
    steps: Sequence[Step],
    snapshot: StackSnapshot,
    variables: Mapping[str, Mapping[str, str]],
    meanwhile: WhileEngineRuns = lambda: nullcontext(lambda: None),
) -> None:
    """`variables` are each task's envs and secrets."""
    from skyiac.agent.storage.remotes import keys_in
    from skyiac.engine import driver

    _require_within_bounds(graph, steps, snapshot)
    # The driver checks again, but by then hooks have run and nodes may have been cleared away.
    may_go, unchanged = approved_to_go(locked.stack, steps, snapshot), settled(graph, steps)
    check_run(locked.stack, locked.stack.checkpoint(), graph, unchanged, may_go)
    is_stale = any(
        cluster.has_gaps or cluster.seen.edits or cluster.seen.is_ahead for cluster in snapshot.clusters.values()
    )
    doomed = {step.resource.key for step in steps if step.is_destructive}
    for cluster in snapshot.clusters.values():
        going = doomed | {node.resource.key for node in cluster.nodes_that_are("gone")}
        if leaving := [node for node in cluster.nodes if node.resource.key in going]:
            wind_down(locked, cluster, leaving, "down", snapshot)
        # The state is about to forget a resource of which one node has gone, and with it where the others are.
        if orphans := [node.resource for node in leaving if node.state != "gone" and node.resource.key not in doomed]:
            cluster.target.clear(orphans)
    remove_orphans(snapshot, locked.emit)
    for cluster in (one for one in snapshot.clusters.values() if one.target.nodes_go_together):
        # The engine makes new nodes first, and they may need the quota that the old ones hold.
        if any(step.group == cluster.key and step.operation == "replace" and is_node(step.resource) for step in steps):
            cluster.target.clear([node.resource for node in cluster.nodes])
            # Nodes that come back unchanged, for the sake of a missing one, are made only after a refresh.
            is_stale |= any(step.group == cluster.key and step.operation == "create" for step in steps)
    new: dict[str, list[Resource]] = {}
    for step in (step for step in steps if step.operation in ("create", "replace") and not step.group.is_data):
        new.setdefault(step.task, []).append(step.resource)
    for task, resources in new.items():
        target = target_of(resources[0].type)
        is_stale |= target.clear(resources)
        target.prepare(resources, variables.get(task, {}))
    stores = [step.resource.inputs for step in steps if step.group.is_data and "keys" in step.resource.inputs]
    keys = {name: key for store in stores for some in variables.values() for name, key in keys_in(store, some).items()}
    try:
        with meanwhile() as on_interrupt:
            driver.apply(
                locked.stack,
                graph,
                unchanged,
                may_go,
                locked.emit,
                refresh=is_stale,
                keys=keys,
                on_interrupt=on_interrupt,
            )
    except SkyiacError as error:
        locked.stack.store.check_locks()  # without the lock, the nodes may be another command's by now
        # Part of a group can run nothing, and would hold its accelerators all the same.
        idle = (new[task] for task in new.keys() & locked.without_work)
        together = [resources for resources in idle if target_of(resources[0].type).nodes_go_together]
        for resources in () if _is_only_a_refusal(error, steps) else together:
            with suppress(SkyiacError):
                target_of(resources[0].type).clear(list(filter(is_node, resources)))
        raise
    collect_garbage(locked, snapshot, keep=[resource for resources in graph.values() for resource in resources])


def _require_within_bounds(graph: Graph, steps: Sequence[Step], snapshot: StackSnapshot) -> None:
    """Raises if new nodes would take a task beyond its approved number of replicas or its price ceiling."""
    growing = {step.group.name for step in steps if step.operation != "delete" and is_node(step.resource)}
    groups = (group for group, resources in graph.items() if resources)
    replicas = Counter(group.name for group in groups if group.is_task)
    for task in filter(None, map(snapshot.approved_task, growing)):
        if replicas[task.name] > task.replicas.most:
            excess = f"have {replicas[task.name]} replicas, and its approved plan allows {task.replicas.most}"
        elif not is_within_ceiling(task, replicas[task.name]):
            excess = f"cost more than the ${task.max_hourly_usd:,.2f} an hour that its approved plan allows"
        else:
            continue
        raise SkyiacError(f"{task.name} would {excess}, so no node was created. `skyiac up` shows a new plan.")


def approved_to_go(stack: StackState, steps: Sequence[Step], snapshot: StackSnapshot) -> set[Key]:
    """The resources that these steps delete or replace, and those that have gone by themselves.

    Raises if a step harms a task that the approval in force does not know, or data that another stack uses.
    """
    existing = {one.key for cluster in snapshot.clusters.values() for one in cluster.existing}
    harmful = [step for step in steps if step.is_destructive and step.resource.key in existing]
    if approval := snapshot.approval:
        known = {task.name for task in approval.tasks} | approval.removed.keys()
        if unknown := [step for step in harmful if step.group.is_task and step.task not in known]:
            raise not_in_the_plan(stack, [f"{step.operation} {step.resource.name}" for step in unknown])
    data = {step.group for step in harmful if step.group.is_data and core_of(step.group, [step.resource])}
    for name, users in snapshot.used_by_others(data).items():
        raise SkyiacError(f"{kept_for_others(snapshot.storage[name], users)} Run the command again for a new plan.")
    recorded = {one.key for cluster in snapshot.clusters.values() for one in cluster.resources}
    return {step.resource.key for step in harmful} | (recorded - existing)


def _is_only_a_refusal(error: SkyiacError, steps: Sequence[Step]) -> bool:
    """The loop then goes on, and gives the other tasks' nodes their work."""
    error_texts = error.error_texts if isinstance(error, EngineError) else {}
    failed = [step.resource for step in steps if step.resource.key in error_texts]
    return bool(failed) and all(is_node(one) and target_of(one.type).refusal(error_texts[one.key]) for one in failed)


def roll_back(locked: LockedStack, tasks: Collection[str], before: StackSnapshot) -> None:
    """Deletes the nodes that these tasks have gained since `before`, and all else of a task that had none."""
    now, steps = locked.refresh(), []
    graph: dict[GroupKey, Sequence[Resource]] = {name: cluster.existing for name, cluster in now.clusters.items()}
    for name in now.clusters.keys() & map(GroupKey.of_task, tasks):
        cluster, nodes_before = now.clusters[name], before.clusters[name].nodes if name in before.clusters else ()
        old = {node.id for node in nodes_before if node.state != "gone"}
        new = {node.resource.key for node in cluster.nodes if node.id not in old}
        graph[name] = [one for one in cluster.existing if old and not new.intersection([one.key, *one.after])]
        steps += [
            Step(operation="delete", group=name, resource=one) for one in cluster.resources if one not in graph[name]
        ]
    if steps:
        apply(locked, {name: some for name, some in graph.items() if some}, steps, now, {})
    else:
        remove_orphans(now, locked.emit)


def collect_garbage(locked: LockedStack, snapshot: StackSnapshot, keep: Sequence[Resource]) -> None:
    """Removes what a crashed apply made but never recorded, and sees out what the engine has deleted. Never data."""
    known: list[Resource] = [
        one for name, cluster in snapshot.clusters.items() if not name.is_data for one in cluster.resources
    ]
    if snapshot.last_approval:
        known += [one for task in snapshot.last_approval.tasks for one in task.pin.resources]
        known += [one for shared in snapshot.last_approval.shared if not shared.key.is_data for one in shared.resources]
    targets = [target_of(resource.type) for resource in known]
    if not keep:  # the owner alone finds what is on this machine, even if the state has lost all trace of it
        targets += targets_on_this_machine()
    for target in dict.fromkeys(targets):
        for name in target.orphans.collect_garbage(locked.stack.owner, known, keep) if target.orphans else ():
            locked.emit(Warned(f"Removed {name}, which an interrupted run had left."))


def remove_orphans(snapshot: StackSnapshot, emit: Emit) -> None:
    unrecorded = {(name, one.key) for name, orphans in find_orphans(snapshot).items() for one in orphans}
    for name, orphans in find_orphans(snapshot, with_gone=True).items():
        if finder := snapshot.clusters[GroupKey.of_task(name)].target.orphans:
            finder.delete_orphans(orphans)
        for orphan in (one for one in orphans if (name, one.key) in unrecorded):
            emit(Warned(f"Removed {orphan.type} {orphan.name}, which an interrupted run had left."))
