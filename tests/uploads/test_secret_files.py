"""A file that was once given as a secret file is never an upload."""

import json
import os
import shutil

import pytest

import skyiac
from skyiac.spec.project import find_project
from skyiac.spec.secret_files import SecretFiles, remember_secret_file
from skyiac.state.secret_paths import note_secret_paths
from skyiac.state.stack import StackState
from tests.uploads.checkouts import scanned, sent


def planned_files(machine, **overrides):
    options = skyiac.PlanOptions(overrides=skyiac.Overrides(**overrides))
    return [change.path for change in skyiac.plan("t.yaml", options, offline=True).tasks[0].files]


def test_it_stays_out_through_links_copies_edits_and_moves(machine):
    code = machine.write("code/train.py").parent
    secret = machine.write("code/keys", "A=1")
    (code / "current").symlink_to("keys")
    remember_secret_file(code / "current")
    shutil.copy(secret, code / "backup")
    os.link(secret, code / "hard")
    secret.write_text("A=2")
    (code / "current").unlink()
    machine.write("code/current", "A=3")
    assert sent(machine.cwd, workdir="code") == ["train.py"]
    assert "4 files (backup, current, hard and 1 more) once given as a secret" in scanned(code, workdir=".")[1]
    (code / "hard").unlink()
    moved = code.rename(machine.cwd / "moved")
    (moved / "keys").write_text("A=4")
    assert sent(machine.cwd, workdir="moved") == ["train.py"]
    (machine.cwd / "alias").symlink_to(moved / "keys")
    for source in ("moved/keys", "moved/backup", "alias"):
        for mount in (source, {"name": "bucket", "source": [source]}):
            with pytest.raises(skyiac.InputError, match="so it is never uploaded"):
                scanned(machine.cwd, file_mounts={"/in": mount})
    assert not any(b"A=" in path.read_bytes() for path in machine.data.rglob("*.json"))


def test_an_empty_one_does_not_stand_for_other_empty_files(machine):
    machine.write("__init__.py")
    remember_secret_file(machine.write("keys"))
    assert sent(machine.cwd, workdir=".") == ["__init__.py"]


def test_an_env_file_is_one_only_if_it_has_the_value_of_a_secret(machine):
    machine.task(workdir=".", run="true", secrets={"TOKEN": None})
    for name, text in (("plain.env", "LR=1"), ("token.env", "TOKEN=x")):
        planned_files(machine, env_file=machine.write(name, text))
    assert planned_files(machine) == ["plain.env"]


def test_other_stacks_on_other_machines_learn_of_it_from_the_state(machine):
    machine.write("Pulumi.yaml", "name: p")
    machine.task(workdir="code", run="true")
    for name in ("new", "old", "plain"):
        machine.write(f"code/{name}.env", f"NAME={name}")
    remember_secret_file("code/new.env")
    note_secret_paths(StackState(find_project(), "new"), SecretFiles().paths)
    shutil.rmtree(machine.data / "secret-files")
    old = StackState(find_project(), "old")
    approval = {"flags": ["--env-file code/plain.env"], "variable_files": ["code/old.env", "code/plain.env"]}
    old.store.write(old.key("approvals", "1.json"), json.dumps(approval).encode())
    assert planned_files(machine) == ["plain.env"]
