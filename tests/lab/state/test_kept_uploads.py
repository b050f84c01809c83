"""Uploads that wait in a shared state are encrypted, and open with the stack's passphrase or key service."""

import json

import pytest

from tests.support import until


@pytest.mark.parametrize(("kind", "seal"), [("s3", "key service"), ("postgres", "passphrase")])
def test_a_waiting_task_gets_its_files_from_the_state_alone(machine, server, open_backend, seal):
    if seal == "key service":
        key = server.client("kms").create_key()["KeyMetadata"]["KeyId"]
        machine.env["SKYIAC_SECRETS_PROVIDER"] = f"awskms://{key}?region=us-east-1&endpoint=http://{server.address}"
        del machine.env["PULUMI_CONFIG_PASSPHRASE"]
    settings = machine.write("code/settings", "marker-kept")
    defaults = {"resources": {"infra": "local"}, "workdir": "code", "envs": {"MARKS": str(machine.marks)}}
    tasks = {"one": {"run": until("go")}, "two": {"run": 'cp settings "$MARKS/seen"', "after": ["one"]}}
    machine.write("s.yaml", json.dumps({"defaults": defaults, "tasks": tasks}))
    machine.up("s.yaml", "--detach")
    store, uploads = open_backend().store, "skyiac/projects/default/s/uploads"
    [copy] = (path for name in store.names(uploads) for path in store.folder(f"{uploads}/{name}").iterdir())
    assert b"marker-kept" not in copy.read_bytes()
    settings.unlink()
    machine.env.pop("SKYIAC_SECRETS_PROVIDER", None)
    machine.mark("go")
    machine.run("reconcile", "s", "--watch")
    assert machine.marked("seen") == ["marker-kept"]
