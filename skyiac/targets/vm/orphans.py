"""Finds and deletes what an interrupted apply made and never recorded. Only an exact match counts."""

from collections.abc import Iterator, Sequence

from skyiac.graph import Deployed, Resource
from skyiac.targets.vm import names
from skyiac.targets.vm.cloud import Access, Cloud, Instance
from skyiac.targets.vm.observe import is_recorded_as


class Orphan(Resource):
    access: dict[str, object]
    instance: Instance | None = None


def find(cloud: Cloud, known: Sequence[Resource], keep: Sequence[Resource]) -> list[Resource]:
    """Nodes come first, and the rest in the order in which they can be deleted."""
    nodes: dict[tuple[str, str | None], Resource] = {}
    others: dict[str, Resource] = {}
    kept = {_identity(resource) for resource in keep}
    for access, resources in _by_task(cloud, known):
        for one in cloud.instances(access):
            if (one.state != "gone" or one.is_still_listed) and not any(
                _is(cloud, one, node) for node in keep if node.type == one.type
            ):
                inputs = {"id": one.id or one.name}
                nodes[one.name, one.id] = Orphan(
                    type=one.type, name=one.name, inputs=inputs, access=dict(access), instance=one
                )
        for resource in (one for one in reversed(resources) if one.type not in cloud.node_types):
            if (identity := _identity(resource)) not in kept | others.keys() and cloud.exists(access, resource):
                others[identity] = Orphan(
                    type=resource.type, name=resource.name, inputs=resource.inputs, access=dict(access)
                )
    return [*nodes.values(), *others.values()]


def remove(cloud: Cloud, orphans: Sequence[Resource]) -> None:
    ours = [one for one in orphans if isinstance(one, Orphan)]
    places = {str(one.access): one.access for one in ours if one.instance}
    for access in places.values():
        cloud.power(access, [one.instance for one in ours if one.instance and one.access == access], "delete")
    for orphan in (one for one in ours if not one.instance):
        cloud.delete(orphan.access, orphan)


def _by_task(cloud: Cloud, known: Sequence[Resource]) -> Iterator[tuple[Access, list[Resource]]]:
    """A task's resources follow its Access."""
    groups: list[tuple[Access, list[Resource]]] = []
    for resource in known:
        if resource.type == names.access_type(cloud.name):
            groups.append((resource.inputs, []))
        elif groups and resource.type.startswith((f"{cloud.name}:", f"skyiac:{cloud.name}:")):
            groups[-1][1].append(resource)
    seen = set()
    for access, resources in groups:
        place = access.get("zone") or access["region"]
        if (key := (access["cluster"], place, frozenset(map(_identity, resources)))) not in seen:
            seen.add(key)
            yield access, resources


def _identity(resource: Resource) -> str:
    name = next(
        (resource.inputs[key] for key in ("name", "keyName", "bucket", "accountId") if key in resource.inputs), ""
    )
    return f"{resource.type} {resource.name} {name}"


def _is(cloud: Cloud, instance: Instance, node: Resource) -> bool:
    return is_recorded_as(cloud, instance, node) if isinstance(node, Deployed) else instance.name == cloud.name_of(node)
