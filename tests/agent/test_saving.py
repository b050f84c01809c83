"""What a node saves of a job's results, and when it may delete itself."""

import os
from types import SimpleNamespace

import pytest

from skyiac.agent.daemon import autostop
from skyiac.agent.node.trees import copy_tree
from skyiac.agent.protocol.wire import AgentError
from skyiac.agent.workdir import output
from skyiac.state.default_timer import default_timer
from tests.agent.node import WORKDIR
from tests.support import eventually


def listing(folder):
    found = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {
        str(path.relative_to(folder)): f"-> {path.readlink()}" if path.is_symlink() else path.read_text()
        for path in found
    }


def test_artifacts_are_what_the_job_wrote_with_links_as_links(node, machine):
    node.mount("ARTIFACTS", artifact_store := machine.scratch / "artifacts")
    node.sync({"out/README": "upload"})
    paths = tuple(f"{WORKDIR}/{name}" for name in ("out", "best", "**/*.log", "typo"))
    first = node.run(artifacts=paths, run="echo -n 1 | tee out/m out/a.log; ln -s . out/loop; ln -s out/m best")
    assert first["unmatched"] == [f"{WORKDIR}/typo"]
    written = {"out/m": "1", "out/a.log": "1", "out/loop": "-> .", "best": "1"}
    assert listing(artifact_store / "1-uid/0/home/sky_workdir") == written
    second = node.run(artifacts=paths[:2], run="echo -n 2 > out/new")
    assert second["unmatched"] == [f"{WORKDIR}/best"]
    assert listing(artifact_store / "2-uid/0") == {"home/sky_workdir/out/new": "2", "complete": ""}


def arm(node, **settings):
    node.configure(autostop={"idle_minutes": 0, "down": True, "wait_for": "none"}, **settings)


def test_a_failed_save_fails_the_job_and_turns_deletion_into_a_stop(node, machine):
    node.mount("ARTIFACTS", artifact_store := machine.scratch / "artifacts")
    job = node.run(artifacts=(f"{WORKDIR}/m",), run=f"echo > m; touch '{artifact_store}/1-uid'")
    assert job["status"] == "FAILED" and "the artifacts were not saved" in job["unsaved"]
    arm(node, can_stop=True)
    assert eventually(node.state.halted_by) == "stop"


def test_max_duration_deletes_a_node_even_after_a_failed_save(node, machine):
    node.mount("ARTIFACTS", artifact_store := machine.scratch / "artifacts")
    assert node.run(artifacts=(f"{WORKDIR}/m",), run=f"echo > m; touch '{artifact_store}/1-uid'")["unsaved"]
    arm(node, can_stop=True, max_minutes=0.0001)
    assert eventually(node.state.halted_by) == "down"


def test_a_node_with_unsaved_output_that_cannot_stop_stays(node):
    node.run(run="echo > model.pt")
    arm(node, keeps_output=True, can_stop=False)
    eventually(lambda: os.path.exists(node.state.has_unsaved_output))
    assert node.state.halted_by() is None and node.run(run="cat model.pt")["status"] == "SUCCEEDED"


def test_a_node_that_can_saves_what_jobs_wrote_and_then_goes(node, machine):
    node.sync({"train.py": "1", "config": "1"})
    script = "mkdir -p out __pycache__; echo -n 2 | tee config out/model.pt __pycache__/x; ln -s model.pt out/latest"
    node.run(setup="mkdir .venv; echo > .venv/large; sleep 0.05", run=script)
    arm(node, keeps_output=True, output_folder=str(saved := machine.scratch / "saved"))
    assert eventually(node.state.halted_by) == "down"
    [copy] = saved.iterdir()
    assert listing(copy / "sky_workdir") == {"config": "2", "out/model.pt": "2", "out/latest": "-> model.pt"}


@pytest.mark.parametrize(("can_stop", "event"), [(True, "stop"), (False, "down")])
def test_the_default_timer_expires_after_sixty_idle_minutes(monkeypatch, can_stop, event):
    clock = SimpleNamespace(time=lambda: 0)
    monkeypatch.setattr(autostop, "time", clock)
    timer = autostop.IdleTimer(default_timer("stop_or_delete", can_stop=can_stop).model_dump())

    def due_at(minutes, *activities):
        clock.time = lambda: minutes * 60
        return timer.due(set(activities))

    assert [due_at(59), due_at(70, "job"), due_at(129), due_at(135, "shell"), due_at(194.9)] == [None] * 5
    assert due_at(195) == event


def test_output_past_the_limit_is_refused_unread(node):
    node.run(run=f"truncate -s {output.MOST_BYTES + 1} model.pt")
    with pytest.raises(AgentError, match="at most 1 GB a node is saved"):
        node.channel.call("send_output")


def test_a_copy_writes_as_cp_does(tmp_path):
    (source := tmp_path / "source").write_text("new")
    for name in ("real", "private", "one"):
        (tmp_path / name).write_text("old and longer")
    (tmp_path / "private").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    os.link(tmp_path / "one", tmp_path / "other")
    for name in ("link", "private", "one"):
        assert copy_tree(str(source), "source", str(tmp_path / name)) == (1, 3)
    assert listing(tmp_path) == dict.fromkeys(("source", "real", "private", "one", "other"), "new") | {
        "link": "-> real"
    }
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    (tmp_path / "folder/copy").mkdir(parents=True)
    (tmp_path / "folder/copy/source").symlink_to("../../private")
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/source").write_text("hostile")
    with pytest.raises(AgentError, match="leads out of the copy"):
        copy_tree(str(tmp_path / "sent"), "copy", str(tmp_path / "folder"))
    assert (tmp_path / "private").read_text() == "new"
