"""What replaces a machine, and all that must not."""

import pytest

from skyiac.testing.conformance import node_changes
from tests.support import eventually

pytestmark = pytest.mark.timeout(900)

LOGIN = {"aws": "ubuntu", "gcp": "gcpuser"}


def test_new_images_prices_ports_labels_and_timers_keep_the_machine(machine):
    resources = {"labels": {"team": "a", "empty": ""}}
    machine.task(resources=resources, run="echo precious > kept")
    machine.up()
    before = machine.instance()
    assert machine.lab.firewall()[0] == ("22", ["0.0.0.0/0"]) and before["tags"]["empty"] == ""

    machine.lab.new_images()
    machine.env["SKYIAC_CACHE"] = str(own_cache(machine))
    header = "InstanceType,vCPUs,MemoryGiB,AcceleratorName,AcceleratorCount,Region,AvailabilityZone,Price,SpotPrice\n"
    cheaper = {"aws": "m7i.2xlarge,8,32,,,us-west-2,usw2-az1,0.01,", "gcp": "n4-standard-8,8,32,,,r1,r1-a,0.01,"}
    dearer = f"{before['type']},8,32,,,{before['region']},{before['zone']},9,"
    machine.write(f"prices/{machine.cloud}/vms.csv", f"{header}{cheaper[machine.cloud]}\n{dearer}\n")
    machine.run("catalog", "refresh", machine.cloud, "--url", "prices", "--force")
    unchanged = machine.json("plan", "t.yaml", "--detailed-exitcode")
    assert unchanged["changes"] == unchanged["drift"] == [] and "goog-" not in str(unchanged)

    config = {machine.cloud: {"ssh_source_ranges": "192.0.2.0/24", "source_ranges": "0.0.0.0/0"}}
    resources = {"labels": {"team": "b", "empty": ""}, "ports": 8080, "autostop": "1h", "max_duration": "12h"}
    machine.lab.inside(before["id"], "touch -d '-2 days' /var/lib/skyiac/agent/started")
    machine.task(resources=resources, config=config, run="echo precious > kept")
    plan = machine.json("plan", "t.yaml")
    assert node_changes(machine, plan) == [("update", "t-0")] and "goog-" not in str(plan)
    machine.up()
    after = machine.instance()
    assert (after["id"], after["tags"]["team"], after["public_ip"]) == (before["id"], "b", before["public_ip"])
    assert machine.lab.firewall()[:2] == [("22", ["192.0.2.0/24"]), ("8080", ["0.0.0.0/0"])]
    assert machine.status()["endpoints"] == [f"{before['public_ip']}:8080"]
    assert machine.json("plan", "t.yaml", "--detailed-exitcode")["changes"] == []

    bigger = ("t.yaml", "--disk-size", 300, "--rerun")
    plan = machine.json("plan", *bigger)
    [replaced] = [one for one in plan["changes"] if one["type"] == machine.node_type]
    assert replaced["action"] == "replace" and "256 -> 300" in replaced["reason"] and "will be lost" in str(plan)
    machine.lab.quota(before["region"], 1)
    machine.up(*bigger)
    assert machine.instance()["id"] != before["id"]
    machine.run("destroy", "t", "--yes")
    machine.assert_nothing_is_left()


def own_cache(machine):
    """With the engine of the shared one, so that a refreshed catalog reaches no other test."""
    cache = machine.root / "cache"
    cache.mkdir()
    (cache / "pulumi").symlink_to(f"{machine.env['SKYIAC_CACHE']}/pulumi")
    return cache


def test_a_machine_that_was_stopped_is_started_and_reached_at_its_new_address(machine):
    machine.task(setup="echo precious > kept")
    machine.up()
    before = machine.instance()
    machine.lab.stop(before["id"])
    plan = machine.json("plan", "t.yaml")
    assert (plan["tasks"][0]["cluster_action"], plan["changes"]) == ("start", [])
    assert 0 < plan["cost"]["hourly_usd_before"] < 0.05 < plan["cost"]["hourly_usd_after"]
    machine.up()
    after = machine.instance()
    assert after["id"] == before["id"] and after["public_ip"] != before["public_ip"]
    assert machine.run("ssh", "t", "--", "cat kept; whoami").lines == ["precious", LOGIN[machine.cloud]]

    machine.run("stop", "t")
    assert machine.instance()["state"] == "stopped" and machine.status()["status"] == "STOPPED"
    machine.run("start", "t")
    machine.run("exec", "t", "-d", "--", "echo before the stop; exit 3")
    machine.run("autostop", "t", "-i", 0)
    eventually(lambda: machine.instance()["state"] == "stopped", "autostop")
    assert machine.run("logs", "t", code=100).out == "before the stop\n"
    machine.run("start", "t")
    assert machine.run("exec", "t", "--", "cat kept").out == "precious\n"


def test_credentials_of_another_account_are_not_taken_for_lost_nodes(aws):
    aws.task(run="true")
    aws.up()
    [state] = aws.data.glob("state/.pulumi/stacks/*/t.json")
    state.write_text(state.read_text().replace("123456789012", "210987654321"))
    for command in (["status", "t"], ["destroy", "t", "--yes"], ["up", "t.yaml", "--yes"]):
        assert "The stack is in the AWS account 210987654321" in aws.run(*command, code=1).err
    assert len(aws.lab.instances()) == 1
