"""The limits on old logs, in the state and on nodes."""

import json
import os
import shutil
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skyiac.agent.logs.joblog import LogWriter
from skyiac.agent.logs.retention import Limits, OldLog, notes_on, over_the_limits, trim_node
from skyiac.agent.node.paths import NodeState, write_json
from skyiac.spec.project import find_project
from skyiac.state import job_logs
from skyiac.state.stack import StackState
from tests.support import eventually

DAY = 86400


@given(st.lists(st.integers(1, 100), min_size=1), st.integers(1, 300))
def test_the_newest_logs_that_fit_are_kept(sizes, limit):
    going = over_the_limits([OldLog(job, size, 0) for job, size in enumerate(sizes)], Limits(limit), 0)
    assert list(going) == list(range(len(going)))
    kept = sizes[len(going) :]
    assert len(kept) == 1 or 0 < sum(kept) <= limit
    assert not going or sum(sizes[len(going) - 1 :]) > limit


def test_a_node_spares_what_is_running_fresh_unshipped_or_latest(tmp_path):
    state, now = NodeState(str(tmp_path)), 100 * DAY
    ends = {1: DAY, 2: now - DAY, 3: now - DAY, 4: now - 60, 5: now - DAY, 6: None}
    for job, ended_at in ends.items():
        os.makedirs(state.job(job).logs)
        write_json(state.job(job).record, {"status": "RUNNING" if ended_at is None else "FAILED", "ended_at": ended_at})
        LogWriter(state.job(job).logs, "run", 0).append(b"x" * 2000)
    trim_node(state, Limits(max_bytes=1024), now, unshipped={1, 3})
    assert [job for job in ends if os.path.exists(f"{state.job(job).logs}/run.log")] == [3, 4, 5, 6]
    assert "older than config.log_history.max_age (90d)" in notes_on(state.job(1).logs)[0]
    assert "outgrown config.log_history.max_size (1 KB)" in notes_on(state.job(2).logs)[0]


def test_keeping_a_log_takes_as_many_requests_however_many_are_kept(machine):
    stack, calls = StackState(find_project(), "t"), Counter()
    store = stack.store

    class Counting:
        def __getattr__(self, name):
            calls[name] += 1
            return getattr(store, name)

    stack.store = Counting()
    for job in range(1, 30):
        calls.clear()
        with job_logs.keep(stack, SimpleNamespace(task="t", id=job, ended_at=None)) as folder:
            LogWriter(str(folder), "run", 0).append(b"line\n")
        assert calls == {"new_folder": 1, "read": 1, "write": 1, "keys": 1}


@pytest.mark.slow
def test_the_state_keeps_to_its_size_and_logs_says_what_went(machine):
    machine.task(run="seq 500", config={"log_history": {"max_size": "3KB"}})
    machine.up()
    machine.run("exec", "t", "--", "seq", "501")
    assert len(machine.run("logs", "t", "1").lines) == 500, "the node still has it"
    machine.run("destroy", "t", "--yes")
    first = machine.run("logs", "t", "1")
    assert first.out == "" and "Job 1 of t: its output was dropped on" in first.err and "max_size (3 KB)" in first.err
    assert len(machine.run("logs", "t", "2").lines) == 501

    machine.task(run="seq 9000", config={"log_history": {"max_size": "3KB"}})
    machine.up()
    end = machine.run("logs", "t")
    assert end.lines[-500:] == [str(number) for number in range(8501, 9001)] and len(end.raw) < 3200
    assert "the first 40,821 bytes of its output were dropped" in end.err
    assert [path.name for path in machine.data.glob("**/t/logs/t/*")] == ["3"]


@pytest.mark.slow
def test_old_logs_go_from_the_state_and_from_every_node(machine):
    machine.task(run="echo old", num_nodes=2)
    machine.up()
    [entry] = machine.data.glob("**/log-sizes/t/*")
    then = int(time.time()) - 30 * DAY  # within the usual limit, which the nodes may be applying just now
    shutil.move(entry, entry.with_name(f"{entry.name.rpartition('-')[0]}-{then}"))
    head, worker = (NodeState(str(node / "agent")).job(1) for node in machine.nodes())
    with open(head.record) as file:
        write_json(head.record, {**json.load(file), "ended_at": then})
    for name in os.listdir(worker.folder):
        os.utime(os.path.join(worker.folder, name), (then, then))

    machine.task(run="echo old", num_nodes=2, config={"log_history": {"max_age": "2w"}})
    machine.up()
    assert list(machine.data.glob("**/t/logs/t/*")) == []
    eventually(lambda: notes_on(head.logs) and notes_on(worker.logs), "the nodes to drop it")
    assert list(machine.data.glob("**/run*.log")) == []
    for _ in ("from the node", "from the state"):
        said = machine.run("logs", "t")
        assert said.out == "" and "older than config.log_history.max_age (14d)" in said.err
        machine.run("destroy", "t", "--yes")
