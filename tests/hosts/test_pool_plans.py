"""Pools as they are written. No host is asked."""

import json

import pytest

import skyiac
from skyiac.agent.protocol.wire import Channel
from skyiac.targets.hosts.login import Login
from skyiac.targets.ssh.on_node import host
from skyiac.transport import UnreachableError, exchange, within
from tests.clouds.planning import planned, refused

DESK = {"pools": {"desk": {"hosts": ["one", "two"]}}}


def give_pools(machine, text):
    (machine.home / ".sky").mkdir()
    (machine.home / ".sky/ssh_node_pools.yaml").write_text(text)


def test_skypilots_file_is_read_without_its_passwords_and_the_config_adds_to_it(machine):
    give_pools(machine, "lab: {user: ann, password: hunter2, hosts: [a, bo@b, {ip: c, port: 22, password: hunter2}]}")
    plan = planned(machine, "ssh/lab", {"ssh": DESK})
    hosts = [{"host": "a", "user": "ann"}, {"host": "b", "user": "bo"}, {"host": "c", "user": "ann", "port": 22}]
    assert plan.changes[0].inputs["hosts"] == hosts and "hunter2" not in plan.model_dump_json()
    assert planned(machine, "ssh/desk", {"ssh": DESK}).tasks[0].placement.where == "ssh/desk"


def test_the_cheapest_pool_comes_before_any_cloud(machine):
    pools = {name: {"hosts": name} for name in ("dear", "cheap")}
    prices = {
        "pricing": {"accelerators": {"L4": 3}},
        "context_configs": {"cheap": {"pricing": {"accelerators": {"L4": 2}}}},
    }
    placement = (
        planned(machine, None, {"ssh": {"pools": pools, **prices}}, resources={"accelerators": "L4:2"})
        .tasks[0]
        .placement
    )
    assert (placement.where, placement.node_hourly_usd) == ("ssh/cheap", 4)


def test_a_policy_names_a_pool_as_infra_does(machine):
    def violations(allowed):
        tasks = {"t": {"resources": {"infra": "ssh/desk"}}}
        machine.write(
            "s.yaml", str({"policy": {"allowed_targets": [allowed]}, "config": {"ssh": DESK}, "tasks": tasks})
        )
        return skyiac.plan("s.yaml", offline=True).violations

    assert not violations("ssh/desk") and violations("ssh/other")


@pytest.mark.parametrize(
    ("ssh", "fields", "said"),
    [
        ({}, {}, "there is no pool 'desk'. Pools are in config.ssh.pools"),
        ({"pools": {"dsek": {"hosts": "a"}}}, {}, "Did you mean 'dsek'?"),
        ({"pools": {"desk": {"hosts": []}}}, {}, "has no hosts"),
        ({"pools": {"desk": {"hosts": ["-oProxyCommand=x"]}}}, {}, "is not a host"),
        ({"pools": {"desk": {"hosts": ["a;reboot"]}}}, {}, "is not a host"),
        ({"pools": {"desk": {"hosts": "a", "user": "$(x)"}}}, {}, "is not a user's name"),
        ({"pools": {"desk": {"hosts": "a", "password": "x"}}}, {}, "password: unknown key"),
        (DESK, {"num_nodes": 3}, "the pool desk has 2"),
        (DESK, {"resources": {"image_id": "docker:python"}}, "--image-id none"),
        (DESK, {"volumes": {"/ckpt": {"name": "ckpt", "size": 1}}}, "the next run may get another host"),
        (DESK, {"artifacts": ["out"]}, "config.storage.bucket"),
        (DESK, {"file_mounts": {"/usr": "."}}, "it would hide /usr/bin"),
    ],
)
def test_bad_input(machine, ssh, fields, said):
    assert said in refused(machine, "ssh/desk", {"ssh": ssh}, **fields)


def test_an_error_in_the_file_has_its_line(machine):
    give_pools(machine, "desk:\n  user: ann\n  host: [a]\n")
    assert "~/.sky/ssh_node_pools.yaml:3: host: unknown key. Did you mean 'hosts'?" in refused(machine, "ssh/desk")


def test_a_host_deletes_only_its_own_node_from_a_home_that_it_shares(machine):
    task = machine.home / ".skyiac/nodes/owner/t"
    for rank, name in enumerate((host.describe()["machine"], "another host")):
        (task / str(rank)).mkdir(parents=True)
        (task / f"{rank}/node.json").write_text(json.dumps({"nodeId": f"a-{rank}", "machine": name}))
    assert [record["nodeId"] for record in host.clear("owner")] == ["a-0"] and list(task.iterdir()) == [task / "1"]


def test_a_machine_that_hangs_is_given_up(machine):
    stream = Login().open(["sleep", "600"])
    with pytest.raises(UnreachableError, match="box has not answered"), within(0.1, stream, "box"):
        channel = Channel(stream.reader, stream.writer)
        with exchange(stream, channel, "box"):
            channel.receive()
