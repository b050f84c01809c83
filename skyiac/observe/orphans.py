"""What an interrupted apply made in a cloud and never recorded."""

from skyiac.graph import Resource
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.targets.registry import target_of


def find_orphans(snapshot: StackSnapshot, *, with_gone: bool = False) -> dict[str, list[Resource]]:
    """By task. `with_gone` adds nodes that have gone, but still hold their names."""
    found = {}
    for name, cluster in snapshot.task_clusters.items():
        task, finder = snapshot.approved_task(name), cluster.target.orphans
        pinned = [one for one in task.pin.resources if target_of(one.type) is cluster.target] if task else []
        # A task's first resource is recorded before any other is begun, so one that has none has no strays.
        if finder and (
            not task or cluster.has_gaps or {one.key for one in pinned} - {one.key for one in cluster.resources}
        ):
            keep = cluster.existing if with_gone else cluster.resources
            found[name] = finder.find_orphans([*cluster.resources, *pinned], keep)
    return {name: orphans for name, orphans in found.items() if orphans}
