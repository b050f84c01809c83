"""Offline, today's plan leaves alone the resources that the last release compiled for AWS, GCP and Kubernetes."""

from pathlib import Path

import pytest

from tests.promises.release import Installation

STORAGE = {"file_mounts": {"/runs": {"name": "runs"}}, "volumes": {"/work": {"name": "work", "size": 100}}}
GPUS = {"accelerators": "H100:8", "network_tier": "best", "use_spot": True, "image_id": "docker:ubuntu:24.04"}
QUEUED = {"config": {"kubernetes": {"kueue": {"local_queue_name": "q"}, "dws": {"enabled": True}}}}
TASKS = {
    "aws": ("aws", {"ports": 8888}, {"num_nodes": 2}),
    "aws with GPUs": ("aws", GPUS, {"num_nodes": 2}),
    "aws with storage and logs": ("aws", {}, {**STORAGE, "config": {"logs": {"store": "aws"}}}),
    "gcp": ("gcp", {"ports": 8888}, {"num_nodes": 2}),
    "gcp with GPUs": ("gcp", GPUS, {"num_nodes": 2}),
    "gcp with storage and logs": ("gcp", {}, {**STORAGE, "config": {"logs": {"store": "gcp"}}}),
    "kubernetes": ("k8s", {"ports": 8888}, {"num_nodes": 2}),
    "kubernetes in a queue": ("k8s", {"accelerators": "L4:1"}, {"num_nodes": 2, **QUEUED}),
    "kubernetes with storage": ("k8s", {}, STORAGE),
}


@pytest.mark.slow
@pytest.mark.parametrize(("infra", "resources", "fields"), TASKS.values(), ids=TASKS)
def test_the_same_file_changes_nothing_and_a_new_script_replaces_nothing(machine, infra, resources, fields):
    def planned(run="train", **changed):
        machine.task(run=run, resources={"infra": infra, **resources, **changed}, **fields)
        plan = machine.json("plan", "t.yaml", "--offline", "--replace-running")
        return plan["tasks"][0]["action"], {change["action"] for change in plan["changes"]}

    release = Installation(machine)
    assert planned() == ("run", {"create"})
    release.python(Path(__file__).with_name("as_if_applied.py"))
    assert planned() == ("attach", set()), "the release itself must take the made-up state for its own"
    release.upgrade()

    assert planned() == ("attach", set())
    action, changes = planned(run="evaluate")
    assert action == "restart" and changes <= {"update"}
    assert "replace" in planned(image_id="docker:debian:12")[1]
