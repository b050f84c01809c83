"""The steps from what exists to what is wanted, worked out without the engine."""

from collections.abc import Iterable, Sequence

from skyiac.graph import Graph, GroupKey, Operation, Resource, Step
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.targets.cluster import Cluster
from skyiac.targets.registry import is_node, target_of


def steps_for(group: GroupKey, wanted: Sequence[Resource], cluster: Cluster | None) -> list[Step]:
    """Returns the steps that turn the group's existing resources into `wanted`. `cluster` is None for a new group."""
    existing = {resource.key: resource for resource in cluster.existing} if cluster else {}
    gains_a_node = any(is_node(resource) and resource.key not in existing for resource in wanted)
    steps: list[Step] = []
    replaced_nodes = set()

    def add(operation: Operation, resource: Resource, changed: Iterable[object] = ()) -> None:
        steps.append(Step(operation=operation, group=group, resource=resource, changed=tuple(map(str, changed))))

    for resource in wanted:
        old, target = existing.pop(resource.key, None), target_of(resource.type)
        if old is None or cluster is None:
            add("create", resource)
            continue
        is_forced, differences = target.diff(old, resource)
        if is_forced and is_node(resource):
            replaced_nodes.add(resource.key)
        if not is_forced and replaced_nodes.intersection(resource.after):
            add("replace", resource, ["it goes with its node"])
        elif is_forced or differences:
            add("replace" if is_forced else "update", resource, differences)
        elif old.protect != resource.protect:
            add("update", resource, ["it will be kept after `destroy`" if resource.protect else "it will not be kept"])
        elif is_node(resource) and gains_a_node and target.nodes_go_together:
            add("replace", resource, ["the nodes are made together, and one has gone"])
        elif not is_node(resource) and resource.key in cluster.observation.edits:
            add("update", resource, ["it was edited from outside"])
    for resource in existing.values():
        add("delete", resource)
    return steps


def disrupts(steps: Iterable[Step]) -> bool:
    """True if the steps replace or delete a node, which ends any job that runs on it."""
    return any(step.is_destructive and is_node(step.resource) for step in steps)


def keeps_the_nodes(steps: Iterable[Step]) -> bool:
    """True if the steps create, replace and delete no node."""
    return all(step.operation == "update" or not is_node(step.resource) for step in steps)


def settled(graph: Graph, steps: Iterable[Step]) -> set[tuple[str, str]]:
    """Returns the keys of the graph's resources that no step touches."""
    return {resource.key for resources in graph.values() for resource in resources} - {
        step.resource.key for step in steps
    }


def by_name(steps: Sequence[Step]) -> list[Step]:
    """Sorts the steps by task and resource name. Shorter names go first, so that node 2 comes before node 10."""
    return sorted(steps, key=lambda step: (step.task, len(step.resource.name), step.resource.name))


def steps_to(graph: Graph, snapshot: StackSnapshot) -> list[Step]:
    groups = dict.fromkeys([*graph, *snapshot.clusters])
    return [step for group in groups for step in steps_for(group, graph.get(group, ()), snapshot.clusters.get(group))]
