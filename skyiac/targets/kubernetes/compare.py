"""How a stored object differs from a wanted one, and from what others have made of it."""

from collections.abc import Iterator, Sequence
from typing import Any

from skyiac.graph import Deployed, Resource
from skyiac.targets.api.nodes import Difference
from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.names import Address, Manifest

_FOLLOWS_THE_DIGEST = ("metadata.name", "spec.hostname", names.DIGEST, names.GROUP_LABEL, "secret.secretName")


def compare(old: Deployed, new: Resource) -> tuple[bool, Sequence[Difference]]:
    """By digest, because a refresh mixes what the cluster has added into the stored inputs."""
    before, after = Address.of(old), Address.of(new)
    digests = {one.inputs["metadata"].get("annotations", {}).get(names.DIGEST) for one in (old, new)}
    if before == after and (new.type == names.POD or len(digests) == 1):
        return False, ()
    found = [Difference("context", before.context, after.context)] if before.context != after.context else []
    found += [one for one in _leaves(old.inputs, new.inputs, "") if not one.path.endswith(_FOLLOWS_THE_DIGEST)]
    return before != after, found or [Difference("metadata.name", before.name, after.name)]


def _leaves(old: Any, new: Any, path: str) -> Iterator[Difference]:
    if isinstance(old or new, dict) and isinstance(new or old, dict) and (old or new):
        for key in sorted({*(old or ()), *(new or ())}, key=lambda key: (key == "metadata", key)):
            yield from _leaves((old or {}).get(key), (new or {}).get(key), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from _leaves(*pair, f"{path}[{number}]")
    elif old != new:
        yield Difference(path, old, new)


def edits(resource: Deployed, live: Manifest) -> list[Difference]:
    """Only in fields that skyiac set, and beside what the cluster first made of them, so no addition is an edit."""
    views = [resource.inputs, resource.outputs, live]
    if resource.type == names.POD:  # the rest cannot be edited, except by Kueue on admission
        views = [
            {
                "metadata": one["metadata"],
                "image": {each["name"]: each.get("image") for each in one["spec"]["containers"]},
            }
            for one in views
        ]
    return list(_edited(views[0], views[1], views[2], ""))


def _edited(wanted: Any, made: Any, live: Any, path: str) -> Iterator[Difference]:
    if isinstance(wanted, dict) and isinstance(made, dict) and isinstance(live or {}, dict):
        for key in (key for key in wanted if key != "finalizers"):  # which controllers add and take away
            yield from _edited(wanted[key], made.get(key), (live or {}).get(key), f"{path}.{key}".lstrip("."))
    elif all(isinstance(one, list) and len(one) == len(wanted) for one in (wanted, made, live)):
        for number, (one, two, three) in enumerate(zip(wanted, made, live, strict=True)):
            yield from _edited(one, two, three, f"{path}[{number}]")
    elif live not in (wanted, made):
        yield Difference(path, wanted, live)
