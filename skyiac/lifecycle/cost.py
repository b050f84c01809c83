"""What nodes cost by the hour, with their disks. A total with an unknown part is unknown."""

import math
from collections.abc import Iterable
from typing import TypeVar

from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.spec.roles import Sweep
from skyiac.state.approval import ApprovedTask
from skyiac.state.entries import NodesChanged
from skyiac.targets.api.placement import Placement
from skyiac.targets.cluster import Cluster

Amount = TypeVar("Amount", float, float | None)


def total(amounts: Iterable[float | None]) -> float | None:
    """Returns the sum, or None if any amount is unknown."""
    known = list(amounts)
    return None if None in known else round(sum(amount or 0 for amount in known), 4)


def concurrent_amounts(amounts: Iterable[tuple[Sweep | None, Amount]]) -> list[Amount]:
    """Returns the amounts that can apply at the same time.

    Of a sweep with `max_parallel`, only that many of the largest count. None means unknown, and counts as the largest.
    """
    found: list[Amount] = []
    limited: dict[tuple[str, int], list[Amount]] = {}
    for sweep, amount in amounts:
        if sweep and sweep.max_parallel:
            limited.setdefault((sweep.name, sweep.max_parallel), []).append(amount)
        else:
            found.append(amount)
    for (_, max_parallel), of_sweep in limited.items():
        found += sorted(of_sweep, key=lambda amount: math.inf if amount is None else amount)[-max_parallel:]
    return found


def hourly(placement: Placement | None, running: int, stopped: int = 0) -> float | None:
    """The price in USD an hour of that many running and stopped nodes, or None if it is unknown."""
    each = (placement.hourly_usd if placement else None) if running else 0
    return None if each is None else each * running + (placement.disk_hourly_usd if placement else 0) * stopped


def max_hourly(task: ApprovedTask) -> float | None:
    """The task's highest hourly price: with its maximum of replicas, on its most expensive placement."""
    prices = [hourly(pin.placement, task.job.num_nodes) for pin in (task.pin, *task.pin.fallbacks)]
    return None if None in prices else max(price or 0 for price in prices) * task.replicas.most


def is_within_ceiling(task: ApprovedTask, replicas: int = 1) -> bool:
    """Whether that many replicas, at the task's present placement, cost no more than was approved."""
    price = hourly(task.pin.placement, task.job.num_nodes * replicas)
    return task.max_hourly_usd is None or (price is not None and round(price - task.max_hourly_usd, 4) <= 0)


def billed_nodes(cluster: Cluster | None, task: ApprovedTask | None) -> tuple[Placement | None, int, int]:
    """Returns the nodes' placement, the number running and the number stopped.

    Pending nodes count as running, because they will start to bill with no further approval.
    """
    states = [node.state for node in cluster.nodes] if cluster else []
    running = states.count("up") + states.count("pending")
    return task.placement_of(cluster.id) if task and cluster else None, running, states.count("stopped")


def current_hourly(cluster: Cluster | None, task: ApprovedTask | None) -> float | None:
    """The hourly price of the nodes that the task has now."""
    return hourly(*billed_nodes(cluster, task))


def hourly_now(snapshot: StackSnapshot) -> float | None:
    with_nodes = (cluster for group, cluster in snapshot.clusters.items() if group.is_task)
    return total(current_hourly(cluster, snapshot.approved_task(cluster.task)) for cluster in with_nodes)


def node_changes(snapshot: StackSnapshot) -> list[NodesChanged]:
    """Returns a ledger entry for each task whose number of running or stopped nodes differs from the last recorded."""
    meters, changes = snapshot.history.meters, []
    for name in meters.keys() | snapshot.task_clusters.keys():
        cluster, task = snapshot.cluster_of(name), snapshot.approved_task(name)
        last, nodes = meters[name].latest if name in meters else None, cluster.nodes if cluster else ()
        up, stopped = (sum(node.state == state for node in nodes) for state in ("up", "stopped"))
        up_before, stopped_before = (last.up, last.stopped) if last else (0, 0)
        if (up, stopped) == (up_before, stopped_before):
            continue
        place = task.placement_of(cluster.id if cluster else "") if task else last.placement if last else None
        moments = [node.since for node in nodes if node.since and (node.state == "up") == (up > up_before)]
        price, since = hourly(place, up, stopped), max(moments, default=None)
        changes.append(NodesChanged(task=name, up=up, stopped=stopped, placement=place, hourly_usd=price, since=since))
    return changes
