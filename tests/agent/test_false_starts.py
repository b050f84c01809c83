import os

import pytest

from skyiac.agent.daemon import script_runs
from skyiac.agent.node.paths import NodeState, StepFiles, touch


@pytest.mark.parametrize("trace", [None, "pid", "began", "outcome"])
def test_a_new_daemon_may_start_only_a_script_that_cannot_have_run(tmp_path, trace):
    state = NodeState(str(tmp_path))
    step = StepFiles(state.job(1), "run")
    os.makedirs(step.job.folder)
    touch(step.running)
    if trace:
        touch(getattr(step, trace))
    script_runs.forget_false_starts(state)
    assert len(state.steps()) == (1 if trace else 0)
