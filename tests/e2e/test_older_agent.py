"""This client, and nodes whose agents another release started."""

import shutil
import sys
from pathlib import Path

from tests.support import ROOT, eventually, kill

COUNTS = """
    echo started >> $MARKS/rank-$SKYPILOT_NODE_RANK
    n=0; until [ -e $MARKS/go ]; do echo $((n += 1)); sleep 0.05; done
    echo $n > $MARKS/last-$SKYPILOT_NODE_RANK
"""


def start_with_another_release(machine):
    package = machine.scratch / "release/skyiac"
    shutil.copytree(ROOT / "skyiac", package)
    with (package / "agent/daemon/server.py").open("a") as file:
        file.write("# Any difference makes another build.\n")
    older = ["env", f"PYTHONPATH={package.parent}", sys.executable, "-m", "skyiac"]
    machine.start_program([*older, "up", "t.yaml", "--yes", "--detach"]).finish()


def builds(machine, role):
    return {Path(word).name for one in machine.processes(role) for word in one.cmdline() if "/code-" in word}


def test_a_job_goes_on_under_a_newer_client_and_then_a_newer_daemon(machine):
    machine.task(num_nodes=2, run=COUNTS)
    start_with_another_release(machine)
    eventually(lambda: machine.marked("rank-0") and machine.marked("rank-1"))
    daemons, older = machine.processes("daemon"), builds(machine, "daemon")

    assert machine.job_states() == ["RUNNING"]
    following = machine.start("up", "t.yaml", "--yes").wait_for("(rank 1) 1\n")
    assert machine.run("exec", "t", "--num-nodes", 2, "--", "echo beside").out.count("beside") == 2
    assert machine.processes("daemon") == daemons
    [newer] = {path.name for path in machine.nodes()[0].glob("agent/code-*")} - older

    kill(daemons)
    machine.run("exec", "t", "--num-nodes", 2, "--", "true")
    assert builds(machine, "daemon") == {newer} and older <= builds(machine, "runner")

    machine.mark("go")
    for lines in (following.finish().lines, machine.run("logs", "t", 1).lines):
        for rank in (0, 1):
            [last] = machine.marked(f"last-{rank}")
            own = [line.removeprefix(f"(rank {rank}) ") for line in lines if line.startswith(f"(rank {rank}) ")]
            assert own == [str(number + 1) for number in range(int(last))]
            assert machine.marked(f"rank-{rank}") == ["started"]
    assert machine.job_states() == ["SUCCEEDED"] * 3
