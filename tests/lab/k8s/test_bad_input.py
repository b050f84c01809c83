"""Each fault is named with its remedy, and leaves no pod behind."""

import base64
import json
import os
import shutil
import signal
import socket

import pytest

from tests.support import eventually, kill

UNKNOWN_FIELD = {"pod_config": {"spec": {"containers": [{"volumeMount": []}]}}}
NO_SUCH_VOLUME = {"pod_config": {"spec": {"containers": [{"volumeMounts": [{"name": "absent", "mountPath": "/x"}]}]}}}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (
            {"resources": {"infra": "k8s/lav"}},
            "resources.infra: the kubeconfig has no context 'lav'. Did you mean 'lab'?",
        ),
        ({"resources": {"accelerators": "L40S"}}, "no node of lab has L40S. It has L4:8."),
        ({"resources": {"accelerators": "L4:16"}}, "asks for 16 GPUs, but the largest node that fits has 8. Lower it."),
        ({"resources": {"memory": 9000}}, "resources.memory: asks for 9000 GB"),
        ({"num_nodes": 3, "resources": {"accelerators": "L4:4"}}, "the whole cluster has room for 2 pods"),
        ({"resources": {"use_spot": True}}, "no node that fits is a spot node"),
        (
            {"kubernetes": UNKNOWN_FIELD},
            'pod_config: the cluster refuses this: unknown field "spec.containers[0].volumeMount"',
        ),
        ({"kubernetes": NO_SUCH_VOLUME}, 'volumeMounts[4].name: Not found: "absent"'),
        ({"kubernetes": {"pod_config": {"spec": {"hostNetwork": "maybe"}}}}, "PodSpec.spec.hostNetwork of type bool"),
        ({"kubernetes": {"namespace": "absent"}}, "there is no namespace absent in lab"),
        ({"kubernetes": {"remote_identity": "absent"}}, 'serviceaccount "absent" not found'),
    ],
)
def test_what_the_cluster_cannot_run(machine, fields, named):
    machine.task(**fields, run="true")
    refused = machine.up(code=1).err
    assert named in refused and "error: t.yaml:" in refused and "Plan for" not in refused
    machine.assert_nothing_is_left()


def test_a_cluster_out_of_reach_loses_nothing(machine):
    machine.task(run="true")
    machine.up()
    cluster, user = machine.kubeconfig["clusters"][0]["cluster"], machine.kubeconfig["users"][0]
    right_server, right_user = cluster["server"], user["user"]
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port, cause in ((1, "Connection refused"), (silent.getsockname()[1], "timed out")):
            cluster["server"] = f"https://127.0.0.1:{port}"
            machine.write_kubeconfig()
            assert (
                f"does not answer at {cluster['server']}: {cause}" in machine.run("destroy", "t", "--yes", code=1).err
            )
    machine.run("plan", "t.yaml", "--offline", "--detailed-exitcode")
    cluster["server"] = right_server
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "absent-plugin"}
    for user["user"], named in (
        ({"token": "stale"}, "Log in to the cluster again"),
        ({"exec": plugin}, "absent-plugin"),
    ):
        machine.write_kubeconfig()
        assert named in machine.run("status", code=1).err
    user["user"] = right_user
    machine.write_kubeconfig()
    machine.run("destroy", "t", "--yes")
    machine.assert_nothing_is_left()


def test_a_stack_whose_cluster_is_gone_can_be_forgotten(machine):
    machine.task(run="sleep 999")
    machine.up("t.yaml", "--detach")
    config = machine.home / ".kube/config"
    config.write_text(config.read_text().replace(":6443", ":1"))
    assert "--forget" in machine.run("destroy", "t", "--yes", code=1).err
    assert "goes on running, and billing" in machine.run("destroy", "t", "--forget", "--yes").err
    assert machine.json("status")["stacks"] == [] and machine.job_states() == ["LOST"] and len(machine.pods()) == 1
    machine.write_kubeconfig()
    machine.task(run="echo anew")
    assert machine.up().out == "anew\n" and len(machine.pods()) == 1


def test_a_plugin_that_cannot_be_downloaded(machine):
    plugins = os.path.dirname(shutil.which("pulumi-resource-kubernetes"))
    machine.env["PATH"] = machine.env["PATH"].replace(plugins, "/absent")
    del machine.env["PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION"]
    machine.env["PULUMI_PLUGIN_DOWNLOAD_URL_OVERRIDES"] = ".*=http://127.0.0.1:1"
    machine.env["HTTPS_PROXY"], machine.env["NO_PROXY"] = "http://127.0.0.1:1", "127.0.0.1"
    machine.task(run="true")
    assert "put pulumi-resource-kubernetes on the PATH" in machine.up(code=1).err
    machine.assert_nothing_is_left()


def test_half_a_group_is_not_left_when_the_namespace_is_full(machine):
    machine.kubectl("create", "quota", "one", "--hard=pods=1")
    eventually(lambda: machine.get("resourcequotas")[0].get("status"))
    machine.task(num_nodes=2, run="true")
    assert "exceeded quota" in machine.up(code=1).err and machine.pods() == []
    machine.task(run="true")
    machine.up()
    machine.task(resources={"labels": {"replaced": "yes"}}, run="echo replaced")
    assert machine.up().out == "replaced\n"


def test_pods_that_keep_ending_are_not_made_for_ever(machine):
    machine.write("sh", "not a program", mode=0o755).rename(machine.marks / "sh")
    broken = {"containers": [{"env": [{"name": "PATH", "value": str(machine.marks)}]}]}
    machine.task("t", {"pod_config": {"spec": broken}}, run="true")
    refused = machine.up(code=1).err
    assert "did not come up, and have been removed" in refused and refused.count("created kubernetes") == 1
    machine.assert_nothing_is_left()


@pytest.mark.parametrize("then", [["up", "t.yaml", "--yes"], ["destroy", "t", "--yes"]])
def test_pods_that_a_killed_apply_never_recorded_are_found(machine, then):
    machine.task(num_nodes=2, run='echo x >> "$MARKS/runs"')
    bystander = {
        "metadata": {"name": "bystander"},
        "spec": {"containers": [{"name": "c", "image": "localhost:5000/pause"}]},
    }
    machine.apply({"apiVersion": "v1", "kind": "Pod", **bystander})
    applying = machine.start("up", "t.yaml", "--yes").wait_for("created kubernetes:core/v1:Pod")
    os.killpg(applying.process.pid, signal.SIGKILL)
    if engine := machine.processes():
        kill(engine)
    [checkpoint] = machine.data.rglob(".pulumi/stacks/*/t.json")
    state = json.loads(checkpoint.read_text())
    latest = state["checkpoint"]["latest"]  # as if the kill had come before the replies
    latest["resources"] = [one for one in latest["resources"] if one["type"] != machine.node_type]
    checkpoint.write_text(json.dumps(state))
    checkpoint.with_suffix(".json.attrs").unlink(missing_ok=True)
    assert machine.pods()
    machine.run(*then)
    assert len(machine.pods()) == len(machine.marked("runs")) == (2 if then[0] == "up" else 0)
    assert "bystander" in machine.kubectl("get", "pods")


def test_pods_are_not_taken_for_gone_when_their_context_leads_to_another_cluster(machine):
    """The lab has one cluster. Other certificates, and pods that are not there, stand for a second."""
    machine.task(run="true")
    machine.up()
    cluster = machine.kubeconfig["clusters"][0]["cluster"]
    own = cluster["certificate-authority-data"]
    cluster["certificate-authority-data"] = base64.b64encode(base64.b64decode(own) * 2).decode()
    machine.write_kubeconfig()
    machine.kubectl("delete", "pods", "--all", "--now")
    assert "no longer leads to the cluster that has t-0" in machine.run("destroy", "t", "--yes", code=1).err
    cluster["certificate-authority-data"] = own
    machine.write_kubeconfig()
    machine.run("destroy", "t", "--yes")
