"""Each rule of a policy, and the commands that it stops."""

import json
from dataclasses import replace

import pytest

import skyiac
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.planner.draft import Drafter
from skyiac.planner.inputs import inputs_from
from skyiac.planner.lookup import load_stack_ref
from skyiac.planning.build import propose
from skyiac.planning.simulate import as_if_applied
from tests.review.repository import stack
from tests.support import until

H100S = {"accelerators": "H100:8"}
A_SIDECAR = {"pod_config": {"spec": {"containers": [{"name": "extra", "image": "evil/miner"}]}}}


def plan_of(machine, policy, infra="aws", **task):
    stack(machine, {"t": {"run": "true", **task}}, infra, policy=policy)
    return skyiac.plan("s", offline=True)


@pytest.mark.parametrize(
    ("policy", "infra", "breaks", "keeps", "words"),
    [
        ({"max_hourly_cost": 60}, "aws", {"resources": H100S, "num_nodes": 2}, {"resources": H100S}, "up to $110.14"),
        ({"max_hourly_cost": 9999}, "gcp", {"resources": {"accelerators": "B200:8"}}, {}, "an unknown amount"),
        (
            {"max_gpus": 8},
            "aws",
            {"resources": H100S, "num_nodes": 2},
            {"resources": H100S},
            "8, but the stack has up to 16",
        ),
        (
            {"max_nodes": 2},
            "gcp",
            {"resources": {"accelerators": "tpu-v4-32", "infra": "gcp"}},
            {"num_nodes": 2},
            "up to 4",
        ),
        ({"allowed_targets": ["gcp", "k8s/prod"]}, "aws", {}, {"resources": {"infra": "gcp"}}, "t needs aws"),
        ({"allowed_regions": "us-west*"}, "gcp", {"resources": {"infra": "gcp/us-east1"}}, {}, "needs gcp/us-east1"),
        ({"allowed_gpus": ["l4", "A100*"]}, "aws", {"resources": H100S}, {"resources": {"accelerators": "L4"}}, "H100"),
        ({"allowed_images": "team/*"}, "gcp", {"resources": {"image_id": "docker:evil/x"}}, {}, "the image evil/x"),
        (
            {"allowed_images": "docker:team/*"},
            "k8s",
            {"config": {"kubernetes": A_SIDECAR}},
            {"resources": {"image_id": "docker:team/x"}},
            "the image evil/miner",
        ),
        ({"require_autostop": True}, "aws", {}, {"resources": {"autostop": 5}}, "has no resources.autostop"),
        (
            {"require_labels": ["team"]},
            "aws",
            {"resources": {"labels": {"team": ""}}},
            {"config": {"aws": {"labels": {"team": "a"}}}},
            "lacks team",
        ),
        (
            {"no_public_ports": True},
            "aws",
            {"config": {"aws": {"source_ranges": ["0.0.0.0/1", "128.0.0.0/1"]}}},
            {"config": {"aws": {"source_ranges": "192.0.2.0/24"}}},
            "opens 22 to the internet",
        ),
        (
            {"no_public_ports": True},
            "k8s",
            {"resources": {"ports": 80}, "config": {"kubernetes": {"ports": "loadbalancer"}}},
            {"resources": {"ports": 80}},
            "opens 80",
        ),
    ],
)
def test_each_rule(machine, policy, infra, breaks, keeps, words):
    [violation] = plan_of(machine, policy, infra, **breaks).violations
    assert violation.startswith(f"policy.{next(iter(policy))} ") and words in violation
    assert plan_of(machine, policy, infra, **keeps).violations == ()


def test_placement_and_failover_keep_within_it(machine):
    resources = {"accelerators": ["L4", "A100:8", "T4:4", "H100:8"]}
    rules = {"allowed_regions": ["us-west*"], "allowed_gpus": ["L4", "T4", "H100"], "max_gpus": 4}
    plan = plan_of(machine, rules, "*", resources=resources)
    places = [plan.tasks[0].placement, *plan.tasks[0].fallbacks]
    assert plan.violations == () and {one.region for one in places} == {"us-west1", "us-west-2"}
    assert {name for one in places for name in one.accelerators} == {"L4", "T4"}


def test_the_projects_policy_holds_beside_the_stacks(machine):
    machine.write("skyiac.yaml", "policy: {max_nodes: 1}")
    [violation] = plan_of(machine, {"max_nodes": 5}, num_nodes=2).violations
    assert "policy.max_nodes (in skyiac.yaml) is 1" in violation
    machine.task(num_nodes=2, run="true")
    assert "breaks" in machine.up(code=1).err and machine.nodes() == []
    machine.write("skyiac.yaml", "policy: {max_node: 1}")
    for command in (["validate", "skyiac.yaml"], ["plan", "t.yaml", "--offline"]):
        assert "skyiac.yaml:1: policy.max_node: unknown key. Did you mean" in machine.run(*command, code=1).err


@pytest.mark.slow
def test_it_stops_exec_start_and_a_timer_being_turned_off(machine):
    stack(machine, {"t": {"num_nodes": 2, "resources": {"autostop": "1h"}}}, policy={"require_autostop": True})
    machine.up("s")
    assert "timer stays on" in machine.run("autostop", "s", "--cancel", code=1).err
    machine.run("exec", "s", "--", "true")
    machine.write("skyiac.yaml", "policy: {max_nodes: 1}")
    assert "policy.max_nodes" in machine.run("exec", "s", "--", "true", code=1).err
    assert machine.job_states("s") == ["SUCCEEDED"]
    machine.run("stop", "s")
    assert "policy.max_nodes" in machine.run("start", "s", code=1).err and machine.status("s")["status"] == "STOPPED"
    machine.write("skyiac.yaml", "policy: [broken")
    machine.run("destroy", "s", "--yes")


@pytest.mark.slow
def test_a_protected_task_outlives_the_removal_of_its_protection(machine):
    tasks = {"t": {"run": until("never")}, "other": {"run": "true"}}
    file = stack(machine, tasks, policy={"protected_tasks": "t"})
    machine.up("s", "--detach")
    assert "delete its nodes" in machine.up("s", "--down", code=1).err
    assert "Leave --down out" in machine.run("autostop", "s/t", "-i", 5, "--down", code=1).err
    stack(machine, {"other": tasks["other"]})
    [violation] = machine.json("plan", "s", "--replace-running", code=1)["violations"]
    assert "as last applied" in violation and "delete its nodes and cancel job 1" in violation
    file.unlink()
    for flags in ([], ["--target", "t"]):
        assert "protected_tasks" in machine.run("destroy", "s", "--yes", *flags, code=1).err
    machine.run("destroy", "s", "--yes", "--target", "other")
    assert [node.name for node in machine.nodes()] == ["t-0"]

    stack(machine, {"t": tasks["t"]})
    plan = json.loads(machine.run("plan", "s", "--detailed-exitcode", "--format", "json", code=2).out)
    assert [(one["before"], one["after"]) for one in plan["policy_changes"]] == [(["t"], None)]
    machine.up("s", "--detach")
    machine.run("destroy", "s", "--yes")
    machine.assert_nothing_is_left()


def test_machines_that_change_only_with_the_next_run_count_both_as_they_are_and_as_they_will_be(machine):
    def plan_for(instance_type, snapshot):
        stack(
            machine,
            {"t": {"run": "true", "resources": {"instance_type": instance_type}}},
            "aws",
            policy={"max_hourly_cost": 1},
        )
        options = skyiac.PlanOptions()
        draft = Drafter(inputs_from(*load_stack_ref("s"), options, offline=True), snapshot).run()
        return draft, propose(draft, snapshot, options)

    small, large = (
        replace(as_if_applied(plan_for(one, StackSnapshot())[0], ""), revision=None)
        for one in ("m5.large", "m5.24xlarge")
    )
    dearer = plan_for("m5.24xlarge", replace(small, clusters={}))[1].plan
    assert "to m5.24xlarge at $4.64 an hour" in dearer.tasks[0].reason and "up to $4.64" in dearer.violations[0]
    still_large = replace(large, last_approval=plan_for("m5.large", large)[1].approval)
    later = plan_for("m5.large", still_large)[1].plan
    assert later.cost.hourly_usd_after == pytest.approx(4.64, abs=0.01) and later.violations
