"""Observes a stack: its nodes, and how the jobs stand that the ledger has no end for."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import chain

from skyiac.errors import SkyiacError
from skyiac.graph import Key
from skyiac.lifecycle.cost import hourly
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.observe.jobs import Probe
from skyiac.observe.unknown_jobs import look_for
from skyiac.state.entries import NodesChanged
from skyiac.state.neighbours import users_of
from skyiac.state.stack import StackState
from skyiac.targets.cluster import Cluster


def survey(
    stack: StackState,
    *,
    record: bool,
    holds_lock: bool = False,
    only: Collection[str] | None = None,
    offline: bool = False,
) -> StackSnapshot:
    """With `record`, the ends that are found go into the ledger.

    `only` limits which tasks are looked at; an empty one observes all nodes and asks no agent.
    """
    history = stack.ledger.snapshot()
    approval = stack.approval(history)
    # Jobs are numbered and submitted under the lock, so with the lock free no job is on its way.
    is_quiet = holds_lock or stack.lock_holder() is None
    recorded = stack.checkpoint().resources
    stored = {task: found for task, found in recorded.items() if not only or task in only}
    clusters = {task: Cluster.observe(task, found, offline=offline) for task, found in stored.items()}
    for target in () if offline else {cluster.target for cluster in clusters.values() if cluster.nodes}:
        with suppress(SkyiacError, OSError):  # only a connection needs them, and it says so
            target.load_credentials(stack.owner, list(chain(*recorded.values())), partial(_reveal, stack))
    for task in (task for task, one in clusters.items() if record and one.status == "UP" and one.has_deferred_job):
        from skyiac.observe.deferred import hand_over

        with suppress(SkyiacError):  # the next survey tries again
            clusters[task] = hand_over(clusters[task])
    for created in (adopted := [] if offline or only == () else look_for(stack, clusters)):
        history.add(created)
        if record:
            stack.ledger.append(created)
    jobs = history.jobs
    for task in jobs if only is None else jobs.keys() & only:
        is_out_of_bounds = offline and task in clusters and not clusters[task].target.runs_on_this_machine
        if not is_out_of_bounds and (unfinished := [job for job in jobs[task].values() if job.is_active]):
            probe = Probe(stack, clusters.get(task), record=record, is_quiet=is_quiet)
            jobs[task] |= {job.id: job for job in probe.look_at(unfinished)}
            if probe.cluster:
                clusters[task] = probe.cluster
    for cluster in (one for one in clusters.values() if record and one.has_deferred_job and one.nodes_that_are("gone")):
        with suppress(SkyiacError):  # nobody will open it now, and it holds secrets
            if cluster.target.deferred_jobs:
                cluster.target.deferred_jobs.take_back(cluster.nodes)
    snapshot = StackSnapshot(history, approval, clusters, jobs, adopted=adopted, users_of=partial(users_of, stack))
    if record and is_quiet and only is None and not offline:
        _read_meters(stack, snapshot)
    return snapshot


def _reveal(stack: StackState, key: Key, output: str) -> str:
    if not (seal := stack.seal()).key_url:
        stack.passphrase(seal)  # without it, the engine need not be loaded, let alone fetched
    from skyiac.engine import driver

    return driver.reveal(stack, key, output)


def _read_meters(stack: StackState, snapshot: StackSnapshot) -> None:
    meters = snapshot.history.meters
    for name in meters.keys() | snapshot.clusters.keys():
        cluster, task = snapshot.clusters.get(name), snapshot.approved_task(name)
        nodes = cluster.nodes if cluster else ()
        up, stopped = (sum(node.state == state for node in nodes) for state in ("up", "stopped"))
        before = (meters[name].latest.up, meters[name].latest.stopped) if name in meters else (0, 0)
        if (up, stopped) == before:
            continue
        place = (
            task.placement_of(cluster.id if cluster else "")
            if task
            else meters[name].latest.placement
            if name in meters
            else None
        )
        moments = [node.since for node in nodes if node.since and (node.state == "up") == (up > before[0])]
        entry = NodesChanged(
            task=name,
            up=up,
            stopped=stopped,
            placement=place,
            hourly_usd=hourly(place, up, stopped),
            since=max(moments, default=None),
        )
        with suppress(OSError):  # the next survey records it
            stack.ledger.append(entry)
