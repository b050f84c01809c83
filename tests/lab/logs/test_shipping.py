"""The real collector, on local nodes, with a key."""

import sys

import psutil
import pytest

from tests.support import eventually, kill, until

one_store = pytest.mark.parametrize("store", ["gcp"], indirect=True)


def shipping_task(machine, store, settings=None, **fields):
    machine.write("keys/writer", store.key)
    section = {**store.settings, "credentials_file": "keys/writer", **(settings or {})}
    machine.task(config={"logs": {"store": store.name, store.name: section, "collector": store.collector}}, **fields)


def files_with(text, folder):
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_every_line_arrives_labelled_and_the_key_reaches_only_the_head(machine, store):
    script = r"""
        seq 3000
        printf '10%%\r50%%\r100%%\n\ncaf\xc3\xa9 \xff\n{"log_group_name": "elsewhere"}\n'
        head -c 100000 /dev/zero | tr '\0' '\1'; echo
        printf "the token is $TOKEN"
    """
    fields = {"num_nodes": 2, "workdir": ".", "setup": "echo prepared", "secrets": {"TOKEN": "hush-hush-hush"}}
    shipping_task(machine, store, {store.labels_key: {"team": "a $b"}}, run=script, **fields)
    result = machine.up()
    assert f"to {'CloudWatch' if store.name == 'aws' else 'Cloud Logging'}, " in result.out + result.err
    [held] = files_with(store.secret, machine.data)
    assert (held.parts[-4:], held.stat().st_mode & 0o777) == (("t-0", "agent", "shipping", "key"), 0o600)
    for process in machine.processes():
        assert store.secret not in str([process.cmdline(), process.environ()])
    assert "lacks" not in machine.run("destroy", "t", "--yes").err
    machine.assert_nothing_is_left()
    assert files_with(store.secret, machine.data) == []

    for rank in "01":
        assert store.texts(rank=rank, phase="setup") == ["prepared"]
        *numbers, bar, accent, order, a, b, c, d, last = store.texts(rank=rank, phase="run")
        assert numbers == [str(number) for number in range(1, 3001)]
        assert (bar, accent, order) == ("100%", "café \ufffd", '{"log_group_name": "elsewhere"}')
        assert a + b + c + d == "\1" * 100_000
        assert last.startswith("the token is ") and "hush" not in last
    lines = store.lines()
    assert {tuple(map(line.get, ("project", "stack", "task", "job", "team"))) for line in lines} == {
        ("default", "t", "t", "1", "a $b")
    }
    places = {line["where"].partition("/")[2] for line in lines}
    assert places == ({"t/job-1/rank-0", "t/job-1/rank-1"} if store.name == "aws" else {"keys-own/logs/skyiac"})
    assert store.writers == {store.writer}


def test_a_store_that_is_down_holds_up_no_job_and_catches_up(machine, store):
    store.is_refusing = True
    shipping_task(machine, store, run=f"echo first; {until('refused')}; echo second")
    up = machine.start("up", "t.yaml", "--yes")
    eventually(lambda: list(machine.data.glob("nodes/*/t-0/agent/shipping/problem.json")), "a refusal")
    machine.mark("refused")
    result = up.finish()
    assert "has not all reached the log store" in result.err and "the lab refuses" in result.err

    store.answers.clear()
    assert "third" in machine.run("exec", "t", "--", "echo", "third").out
    assert store.lines() == []
    store.is_refusing = False
    store.answers.set()
    # Each job has a stream of its own, and the collector sends the streams of a batch in any order.
    eventually(lambda: {"second", "third"} <= set(store.texts()), "the backlog")
    # A batch that the store began to take just as it came back is sent again, and its lines then keep their marks.
    arrived = {(line["job"], int(line["byte"]), line["message"]) for line in store.lines()}
    assert arrived == {("1", 0, "first"), ("1", 6, "second"), ("2", 0, "third")}


@one_store
def test_nodes_go_even_if_the_store_never_answers(machine, store):
    store.answers.clear()
    shipping_task(machine, store, run="echo lost")
    machine.up()
    assert "The log store lacks the last 5 bytes of output" in machine.run("destroy", "t", "--yes").err
    machine.assert_nothing_is_left()
    assert machine.run("logs", "t").lines == ["lost"]


@one_store
def test_a_node_that_ends_itself_first_sends_its_last_lines(machine, store):
    store.is_refusing = True
    shipping_task(machine, store, run="printf 'last words'")
    machine.run("up", "t.yaml", "--yes")
    machine.run("autostop", "t", "--idle-minutes", "0", "--down")
    eventually(lambda: list(machine.data.glob("nodes/*/t-0/agent/shipping/hurry")), "the flush")
    store.is_refusing = False
    eventually(lambda: machine.nodes() == machine.processes() == [], "the node to go")
    assert store.texts() == ["last words"]
    assert files_with(store.secret, machine.data) == []


@one_store
def test_an_evicted_pod_first_sends_its_last_lines(machine, store):
    """A container's first process, here beside a local node."""
    store.is_refusing = True
    shipping_task(machine, store, run=f"trap 'printf saved; exit' TERM; echo training; {until('never')}")
    machine.run("up", "t.yaml", "--yes", "--detach")
    [code] = machine.data.glob("nodes/*/t-0/agent/code-*")
    keeper = machine.start_program([sys.executable, code, "keeper", code.parent, "0", "-", machine.scratch / "message"])
    keeper.wait_for("training").process.terminate()
    eventually((code.parent / "shipping/hurry").exists, "the flush")
    store.is_refusing = False
    keeper.finish(143)
    assert [text for text in store.texts() if text in ("training", "saved")] == ["training", "saved"]


@one_store
def test_it_goes_on_after_a_crash_and_a_restart_and_ends_when_it_is_turned_off(machine, store):
    shipping_task(machine, store, run=f"echo one; {until('killed')}; echo two")
    machine.run("up", "t.yaml", "--yes", "--detach")
    eventually(lambda: list(machine.data.glob("nodes/*/t-0/agent/jobs/1/shipped.json")), "the first line")
    [daemon] = machine.processes("daemon")
    assert daemon.memory_info().rss < 30 << 20
    kill(machine.processes("shipper"))
    machine.mark("killed")
    eventually(lambda: store.texts() == ["one", "two"], "the second line")
    assert len(collectors(machine)) == 1

    machine.run("stop", "t", "--yes")
    (machine.cwd / "keys/writer").unlink()
    assert "only if its nodes have the key already" in machine.run("start", "t").err
    machine.run("exec", "t", "--", "echo", "three")
    eventually(lambda: store.texts() == ["one", "two", "three"], "the third line")

    machine.task(run="echo four")
    machine.up()
    eventually(lambda: not machine.processes("shipper") and not collectors(machine), "the shipper to end")
    assert store.texts() == ["one", "two", "three"]
    assert files_with(store.secret, machine.data) == []


def collectors(machine):
    found = psutil.process_iter(["name", "environ"])
    return [
        one
        for one in found
        if one.info["name"] == "otelcol-contrib"
        and (one.info["environ"] or {}).get("HOME", "").startswith(str(machine.root))
    ]
