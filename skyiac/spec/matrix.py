"""Expands a stack's task over the values of its `matrix`."""

import operator
import re
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate, product

from skyiac.spec.limits import MAX_TASKS
from skyiac.spec.tree import Findings, Node, merged

_KEY = re.compile(r"[A-Za-z_]\w*|resources\.\w+", re.ASCII)
_EMPTY = Node({}, "")


@dataclass(frozen=True)
class Point:
    """One combination of a matrix's values, which becomes one task."""

    name: str
    """The name depends only on this combination's values, so adding a value to the matrix renames no task."""
    fields: Node
    values: str
    """The values as they are displayed, such as `LR=0.1, SEED=2`."""


def points(stack: Node, name: str, findings: Findings) -> list[Point]:
    """Returns each combination of the named task's matrix. The list is empty if the matrix is absent or invalid."""
    entry, errors_before = stack.fields["tasks"].fields[name], len(findings.errors)

    def refuse(message: str, *path: str | int) -> None:
        findings.errors.append(stack.says(message, "tasks", name, *path))

    matrix, limit = entry.get("matrix"), entry.get("max_parallel")
    if limit and (matrix is None or not re.fullmatch(r"[1-9]\d{0,8}", str(limit.value))):
        refuse("must be a whole number, 1 or more." if matrix else "needs a 'matrix' beside it.", "max_parallel")
    if matrix is None:
        return []
    for key in ("envs", "resources"):  # the matrix would otherwise replace an invalid value silently
        if (given := entry.get(key)) and not given.is_map:
            refuse("must be a map of 'key: value' lines.", key)
    if not matrix.fields:
        refuse("must be a map of names to lists, as in {LR: [0.1, 0.01]}.", "matrix")
    for key, values in matrix.fields.items():
        if not _KEY.fullmatch(key):
            refuse("is neither a variable name, nor num_nodes, nor resources.FIELD.", "matrix", key)
        elif not values.items or not all(value.is_scalar and value.value is not None for value in values.items):
            refuse("must be a list of values, as in [0.1, 0.01].", "matrix", key)
    counts = accumulate((len(values.items) for values in matrix.fields.values()), operator.mul)
    if any(count > MAX_TASKS for count in counts):
        refuse(f"has more combinations than the limit of {MAX_TASKS} tasks. Split it.", "matrix")
    if len(findings.errors) > errors_before:
        return []
    keys = sorted(matrix.fields)
    found = [
        _point(name, matrix, dict(zip(keys, values, strict=True)))
        for values in product(*(matrix.fields[key].items for key in keys))
    ]
    for duplicate in [task for task, times in Counter(point.name for point in found).items() if times > 1][:1]:
        refuse(f"gives the task '{duplicate}' twice. Remove or change one of its values.", "matrix")
    return found if len(findings.errors) == errors_before else []


def overridden(point: Node, task: Node) -> list[tuple[str, ...]]:
    """Returns the paths of the values that a matrix set in `point`, and that the merged `task` no longer has."""
    paths = [(section, key) for section in ("envs", "resources") for key in point.fields.get(section, _EMPTY).fields]
    return [
        path
        for path in (*paths, ("num_nodes",))
        if (varied := point.get(*path)) and not ((final := task.get(*path)) and final.text == varied.text)
    ]


def _point(name: str, matrix: Node, values: dict[str, Node]) -> Point:
    fields = matrix.holding({})
    for key, value in values.items():
        layer = value
        for part in reversed(key.split(".") if key == "num_nodes" or "." in key else ["envs", key]):
            layer = value.holding({part: layer})
        fields = merged(fields, layer)
    described = ", ".join(f"{key}={value.text}" for key, value in values.items())
    return Point("-".join([name, *(value.text for value in values.values())]), fields, described)
