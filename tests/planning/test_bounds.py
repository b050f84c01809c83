"""An approval bounds a task's replicas and its price."""

from types import SimpleNamespace

import pytest

from skyiac.errors import SkyiacError
from skyiac.graph import GroupKey, Step
from skyiac.lifecycle.cost import max_hourly
from skyiac.reconciler.apply import Apply
from skyiac.state.approval import Replicas
from tests.planning.world import World, task


@pytest.mark.parametrize(
    ("stored", "key"),
    [
        ("train", GroupKey("task", "train")),
        ("train#2", GroupKey("task", "train", 2)),
        ("bucket:s3/runs", GroupKey("bucket", "s3/runs")),
        ("queue:research", GroupKey("queue", "research")),
    ],
)
def test_a_group_is_stored_under_the_name_that_it_always_had(stored, key):
    assert (GroupKey.parse(stored), str(key)) == (key, stored)


def priced(dollars, **fields):
    one = task("t", nodes=2, **fields)
    placement = one.pin.placement.model_copy(update={"node_hourly_usd": dollars})
    return one.model_copy(update={"pin": one.pin.model_copy(update={"placement": placement})})


def test_the_most_that_a_task_can_cost_counts_every_replica():
    assert max_hourly(priced(1.5, replicas=Replicas(least=0, most=4))) == 12


class Allowed(Exception):
    pass


@pytest.mark.parametrize(
    ("price", "replicas", "refusal"),
    [(1, 3, None), (1, 4, "4 replicas, and its approved plan allows 3"), (1.5, 3, r"more than the \$6.00 an hour")],
)
def test_no_node_is_created_beyond_the_range_or_the_ceiling(price, replicas, refusal):
    approved = priced(price, replicas=Replicas(least=1, most=3), max_hourly_usd=6)
    graph = {GroupKey("task", "t", replica): approved.pin.resources for replica in range(replicas)}
    steps = [Step(operation="create", group=group, resource=graph[group][0]) for group in graph]

    def checkpoint():
        raise Allowed

    locked = SimpleNamespace(stack=SimpleNamespace(checkpoint=checkpoint))
    with pytest.raises(SkyiacError, match=refusal) if refusal else pytest.raises(Allowed):
        Apply(locked, graph, steps, World([approved]).snapshot(), {}).run()
