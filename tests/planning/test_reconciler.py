"""The reconciler's decisions, under any order of losses, failures, crashes and cancellations."""

from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from skyiac.lifecycle.actions import next_actions
from skyiac.spec.roles import Membership, Sweep
from skyiac.state import entries
from skyiac.state.approval import Recovery
from skyiac.state.history import History
from tests.planning.world import World, task

recoveries = st.none() | st.builds(Recovery, most_errors=st.integers(0, 2), exit_codes=st.just((33,)))
picks = st.integers(0, 100)


@st.composite
def stacks(draw):
    shape, tasks = draw(st.sampled_from(["graph", "sweep", "group"])), []
    limit = draw(st.integers(1, 2))
    for number in range(draw(st.integers(1, 4))):
        role = {
            "graph": {"after": tuple(one.name for one in tasks if draw(st.booleans()))},
            "sweep": {"sweep": Sweep(name="s", values="", max_parallel=limit)},
            "group": {
                "membership": Membership(group="g", is_primary=number < limit, delay_seconds=5, is_connected=False)
            },
        }
        tasks.append(task(f"t{number}", draw(st.integers(1, 3)), recovery=draw(recoveries), **role[shape]))
    return tasks


class CheckedWorld(World):
    def started(self, one):
        *earlier, _ = self.history.jobs[one.name].values()
        earlier = [job for job in earlier if job.created.job_kind == "run"]
        ran = [job for job in earlier if job.cause != entries.NEVER_ARRIVED]
        assert not any(job.status == "SUCCEEDED" or job.cancelled_by for job in earlier), "it ran again"
        assert one.recovery or not ran, "it was repeated on a guess"
        assert sum(job.exit_code == 1 for job in earlier) <= (one.recovery.most_errors if one.recovery else 0)
        assert one.name not in self.history.gave_up
        for name in one.after:
            assert self.snapshot().latest_run(name).status == "SUCCEEDED"


class Reconciler(RuleBasedStateMachine):
    @initialize(tasks=stacks())
    def approve(self, tasks):
        self.world = CheckedWorld(tasks)

    @rule(steps=st.integers(1, 6), crashes=st.booleans())
    def reconcile(self, steps, crashes):
        for number in range(steps):
            self.world.step(crashes=crashes and number == steps - 1)

    @rule(seconds=st.sampled_from([1, 30, 3600]))
    def wait(self, seconds):
        self.world.now += seconds

    @precondition(lambda self: self.world.alive)
    @rule(pick=picks)
    def lose_a_node(self, pick):
        self.world.lose(sorted(self.world.alive)[pick % len(self.world.alive)])

    def running(self, pick):
        self.world.survey()
        return self.world.active()[pick % len(self.world.active())] if self.world.active() else None

    @rule(pick=picks, code=st.sampled_from([0, 0, 1, 33]))
    def exit(self, pick, code):
        if job := self.running(pick):
            self.world.end(job, "FAILED" if code else "SUCCEEDED", exit_code=code)

    @rule(pick=picks)
    def cut_a_worker_off_until_the_head_gives_up(self, pick):
        if (job := self.running(pick)) and job.created.num_nodes > 1:
            self.world.unreachable.add(job.created.cluster.split("+")[-1])
            self.world.end(job, "LOST")

    @rule(pick=picks)
    def cancel(self, pick):
        one = self.world.approval.tasks[pick % len(self.world.approval.tasks)]
        if pick % 5 == 0:
            self.world.record(entries.GaveUp, task=one.name, serial=1, state="CANCELLED", reason="")

    @invariant()
    def a_sweep_keeps_to_its_limit(self):
        tasks = self.world.approval.tasks
        with_nodes = [one for one in tasks if self.world.alive.intersection(self.world.nodes_of(one.name))]
        assert not tasks[0].sweep or len(with_nodes) <= tasks[0].sweep.max_parallel

    @rule(pick=picks)
    def exec_on_idle_nodes(self, pick):
        world = self.world
        one = world.approval.tasks[pick % len(world.approval.tasks)]
        if (nodes := world.nodes_of(one.name)) and world.history.jobs.get(one.name):
            job = {"task": one.name, "job": world.history.last_job_id(one.name) + 1}
            where = {"head": nodes[0], "cluster": "+".join(nodes), "num_nodes": 1}
            world.record(entries.JobCreated, **job, **where, job_kind="exec", name="", task_id="")
            world.record(entries.JobEnded, **job, status="SUCCEEDED", started_at=world.now, ended_at=world.now)

    @invariant()
    def a_compacted_history_gives_the_same_actions(self):
        whole = self.world.snapshot()
        with mock.patch.object(History, "recent_job_count", 1):
            compacted = whole.history.compacted()
        assert next_actions(
            self.world.approval, replace(whole, history=compacted, jobs=compacted.jobs)
        ) == next_actions(self.world.approval, whole)

    def teardown(self):
        """Left in peace, every task comes to an end, and no node stays."""
        if world := getattr(self, "world", None):
            world.resolve()
            while world.active():
                world.end(world.active()[0], "SUCCEEDED", exit_code=0)
                world.resolve()
            assert world.alive == set() and world.scripts == {}
            for one in world.approval.tasks:
                assert world.actions().phases[one.name].is_over
                assert not (one.recovery and world.state(one.name) == "LOST"), "it was forgotten"


TestReconciler = Reconciler.TestCase
TestReconciler.settings = settings(max_examples=250, stateful_step_count=40)


def attempts(world, *, lasting, status, **facts):
    """Ends every attempt alike, and counts them."""
    world.resolve()
    while world.active():
        world.now += lasting
        world.end(world.active()[0], status, **facts)
        world.resolve()
        if len(world.history.jobs["t"]) == 30:
            return 30, world.state("t")
    assert world.alive == set()
    return len(world.history.jobs["t"]), world.state("t")


@pytest.mark.parametrize(
    ("recovery", "lasting", "end", "expected"),
    [
        ({"exit_codes": (33,)}, 1, {"status": "FAILED", "exit_code": 33}, (5, "CRASH_LOOP")),
        ({"exit_codes": (33,)}, 100, {"status": "FAILED", "exit_code": 33}, (30, "RUNNING")),
        ({}, 1, {"status": "LOST"}, (10, "CRASH_LOOP")),
        ({}, 100, {"status": "LOST"}, (30, "RUNNING")),
        ({}, 100, {"status": "FAILED", "exit_code": 1}, (1, "FAILED")),
        ({"most_errors": 7}, 1, {"status": "FAILED_SETUP", "exit_code": 1}, (8, "BUDGET_SPENT")),
        ({"most_errors": 7}, 1, {"status": "FAILED_SETUP", "cause": "failed_to_start"}, (1, "FAILED")),
        ({}, 100, {"status": "CANCELLED", "cause": "time_limit"}, (1, "BUDGET_SPENT")),
        ({"most_time_limits": 2}, 100, {"status": "CANCELLED", "cause": "time_limit"}, (3, "BUDGET_SPENT")),
        ({}, 7000, {"status": "LOST", "cause": "evicted"}, (1, "BUDGET_SPENT")),
        ({"most_time_limits": 1}, 7000, {"status": "LOST", "cause": "evicted"}, (2, "BUDGET_SPENT")),
    ],
)
def test_every_kind_of_restart_has_its_limit(recovery, lasting, end, expected):
    pin = {"most_minutes": 120} if lasting > 1000 else {}
    world = World([task("t", recovery=Recovery(**recovery), pin=pin)])
    assert attempts(world, lasting=lasting, **end) == expected


def test_a_group_has_no_nodes_while_one_of_its_tasks_finds_none():
    member = Membership(group="g", is_connected=False)
    world = World([task("a", membership=member), task("b", membership=member)])
    world.step(crashes=True)
    world.record(entries.FailedStart, task="b", reason="no capacity", lacks_machines=True)
    world.step()
    assert world.alive == set() and world.actions().due_at == world.now + 10
    world.record(entries.GaveUp, task="b", serial=1, state="NO_RESOURCES", reason="")
    world.resolve()
    assert (world.state("a"), world.state("b"), world.history.jobs) == ("BLOCKED", "NO_RESOURCES", {})
