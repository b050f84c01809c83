"""What makes a job run again, and what makes its setup run again whatever the nodes have observed."""

import os
import shutil

import pytest

import skyiac
from skyiac.names import digest
from skyiac.planner.draft import draft_of
from skyiac.planner.inputs import PlanOptions, read_inputs

BASE = {
    "workdir": ".",
    "setup": "pip install -r requirements.txt && bash scripts/fetch.sh  # not notes.md",
    "run": "python train.py",
    "envs": {"LR": "1"},
    "secrets": {"TOKEN": "one"},
}


@pytest.fixture
def drafted(machine):
    for name in ("train.py", "notes.md", "requirements.txt", "scripts/fetch.sh"):
        machine.write(name, name)

    def drafted(run_key=None, **changes):
        machine.task(**BASE | changes)
        [task] = draft_of(read_inputs("t.yaml", PlanOptions(run_key=run_key))).tasks
        return task.fingerprint, task.job.setup_key

    return drafted


def differences(before, after):
    return before[0] != after[0], before[1] != after[1]


@pytest.mark.parametrize(
    ("change", "runs", "sets_up"),
    [
        ({"run": "python other.py"}, True, False),
        ({"setup": "true"}, True, True),
        ({"envs": {"LR": "2"}}, True, True),
        ({"num_nodes": 2}, True, True),
        ({"run_key": "2026-01-01"}, True, False),
        ({"file_mounts": {"~/n": "notes.md"}}, True, False),
        ({"secrets": {"TOKEN": "two"}}, False, False),
        ({"resources": {"autostop": 5, "priority": 3, "cpus": 1}}, False, False),
        ({"on_change": "restart"}, False, False),
    ],
)
def test_a_change_to_the_task(drafted, change, runs, sets_up):
    assert differences(drafted(), drafted(**change)) == (runs, sets_up)


@pytest.mark.parametrize(
    ("file", "fields", "runs"),
    [
        ("train.py", {}, True),
        ("requirements.txt", {}, True),
        (".git/index", {}, False),
        ("notes.md", {"watch": ["*.py"]}, False),
        ("scripts/fetch.sh", {"watch": ["./scripts"]}, True),
        ("train.py", {"watch": ["*.py"]}, True),
    ],
)
def test_a_change_to_a_file_leaves_setup_to_the_nodes(drafted, machine, file, fields, runs):
    before = drafted(**fields)
    machine.write(file, "edited")
    assert differences(before, drafted(**fields)) == (runs, False)


def test_another_checkout_agrees_but_for_the_executable_bit(drafted, machine, monkeypatch):
    before = drafted()
    machine.cwd = shutil.copytree(machine.cwd, machine.root / "elsewhere", copy_function=shutil.copyfile)
    monkeypatch.chdir(machine.cwd)
    (machine.cwd / "empty").mkdir()
    (machine.cwd / "train.py").chmod(0o664)
    assert drafted() == before
    (machine.cwd / "train.py").chmod(0o775)
    assert drafted() != before


def test_an_edit_that_keeps_size_and_time_is_seen_through_the_hash_cache(drafted, machine, monkeypatch):
    monkeypatch.setattr("skyiac.uploads.hashes._SETTLED_NANOSECONDS", -1)
    before, status = drafted(), (machine.cwd / "train.py").stat()
    os.utime(machine.write("train.py", "TRAIN.PY"), ns=(status.st_atime_ns, status.st_mtime_ns))
    assert drafted() != before


def test_stored_digests_never_change(machine):
    """A release that changed them would run finished jobs again."""
    machine.write("code/train.py", "print(1)\n")
    machine.write("t.yaml", "resources: {infra: local}\nworkdir: code\nenvs: {A: 1}\nsetup: a\nrun: b")
    [task] = draft_of(read_inputs("t.yaml", PlanOptions())).tasks
    stored = digest([task.fingerprint.model_dump(), task.pin.request])
    assert stored == "e527287b097c208238654f9989643e808afbc9e7e7ac1a62c86914d3572ac4db"


def test_a_mount_below_an_uploaded_link_is_refused(machine):
    (machine.cwd / "data").symlink_to(machine.home)
    machine.write("extra")
    machine.task(workdir=".", file_mounts={"data/extra": "extra"})
    with pytest.raises(skyiac.InputError, match="another upload puts a link there"):
        skyiac.plan("t.yaml", offline=True)
