import os

import pytest

from skyiac.agent.daemon import script_runs
from skyiac.agent.node.paths import NodeState, ScriptRunFiles, touch


@pytest.mark.parametrize("trace", [None, "pid", "began", "outcome"])
def test_a_new_daemon_may_start_only_a_script_that_cannot_have_run(tmp_path, trace):
    state = NodeState(str(tmp_path))
    run = ScriptRunFiles(state.job(1), "run")
    os.makedirs(run.job.folder)
    touch(run.running)
    if trace:
        touch(getattr(run, trace))
    script_runs.forget_false_starts(state)
    assert len(state.script_runs()) == (1 if trace else 0)
