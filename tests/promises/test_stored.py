"""What earlier releases stored opens whole, and an upgrade replaces nothing that is running."""

import json

import pytest

import skyiac
from skyiac.agent.logs import joblog
from skyiac.spec.project import find_project
from skyiac.state.stack import StackState
from tests.promises.recording import STORED


@pytest.fixture(params=sorted(STORED.glob("*.json")), ids=lambda path: path.stem)
def stored(request, machine):
    recorded = json.loads(request.param.read_text())
    for part, folder in (("state", machine.data / "state"), ("work", machine.cwd), ("home", machine.home)):
        for name, text in recorded[part].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text.encode("latin-1"))
    return recorded


def test_the_ledger_the_approval_and_the_plan_file_open(stored):
    stack = StackState(find_project(), "s")
    history = stack.ledger.read()
    assert history.length == sum("/ledger/" in name for name in stored["state"])
    assert {task: jobs[1].is_active for task, jobs in history.jobs.items()} == {"done": False, "running": True}
    assert [task.name for task in stack.approval().tasks] == ["done", "running", "waiting"]
    assert [(change.action, change.task) for change in skyiac.show("s.plan").changes][:1] == [("delete", "running")]
    folder = str(stack.kept_logs(history.jobs["done"][1]))
    kept = b"".join(chunk.data for chunk in joblog.read(folder, 0, joblog.end_offset(folder)))
    assert kept == b"uploaded\n***\n"


def test_the_same_files_plan_no_change_to_what_has_run_or_is_running(stored):
    plan = skyiac.plan("s.yaml", skyiac.PlanOptions(overrides=skyiac.Overrides(secrets={"TOKEN": "x"})), offline=True)
    actions = {task.name: task.action for task in plan.tasks}
    if plan.tasks[0].placement.infra == "local":  # its node is a folder, which is seen to have gone
        assert actions["done"] == "none"
    else:
        assert actions == {"done": "none", "running": "attach", "waiting": "run"}
        assert {(change.task, change.action, change.when) for change in plan.changes} == {
            ("waiting", "create", "later")
        }
