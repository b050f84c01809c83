"""Finds orphans: the resources that an interrupted apply created in a cloud and never recorded."""

from skyiac.graph import Resource
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.targets.registry import target_of


def find_orphans(snapshot: StackSnapshot, *, with_gone: bool = False) -> dict[str, list[Resource]]:
    """Returns them by task. `with_gone` adds the nodes that have ended, but whose names are still taken."""
    found = {}
    for name, cluster in snapshot.task_clusters.items():
        task, finder = snapshot.approved_task(name), cluster.target.orphans
        pinned = (
            [resource for resource in task.pin.resources if target_of(resource.type) is cluster.target] if task else []
        )
        # A task's first resource is recorded before any other is begun, so a task with none has no orphans.
        if finder and (
            not task
            or cluster.has_missing_resources
            or {resource.key for resource in pinned} - {resource.key for resource in cluster.resources}
        ):
            keep = cluster.existing if with_gone else cluster.resources
            found[name] = finder.find_orphans([*cluster.resources, *pinned], keep)
    return {name: orphans for name, orphans in found.items() if orphans}
