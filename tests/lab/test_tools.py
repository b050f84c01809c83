"""pip, uv and conda on a node, against the real package registries."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

from skyiac import conda_forge
from skyiac.targets.hosts.login import Login
from skyiac.targets.hosts.rpc import RpcClient, code_for
from skyiac.targets.slurm import cluster
from skyiac.targets.slurm.on_node.layout import Allocation
from tests.support import CACHE, ROOT, eventually


def test_the_packages_example(machine):
    assert "eigenvalues [1. 3.]" in machine.up(ROOT / "examples/packages.yaml").out


def test_uv_installs_into_the_node_or_the_environment_that_is_meant(machine):
    machine.task(
        setup="""
            set -e
            uv pip install --quiet --system cowsay
            uv pip install --quiet humanize
            ~/.local/bin/uv venv --quiet && uv pip install --quiet inflection
            pip install --quiet --upgrade pip
        """,
        run="""
            set -e
            python -c 'import cowsay, humanize, pip; print(cowsay.__file__, humanize.__file__, pip.__file__, sep="\\n")'
            source .venv/bin/activate && python -c 'import inflection; print(inflection.__file__)'
        """,
    )
    *own, in_project = machine.up().lines[-4:]
    home = machine.workdir().parent
    assert all(path.startswith(f"{home}/sky-user-env/") for path in own)
    assert in_project.startswith(f"{home}/sky_workdir/.venv/") and not (home / "miniconda3").exists()
    assert subprocess.run([sys._base_executable, "-c", "import cowsay"], capture_output=True, check=False).returncode


def test_conda_is_there_for_a_script_that_calls_it(machine):
    machine.task(
        setup="""
            set -e
            pip install --quiet cowsay
            conda create --quiet -n old python=3.10 >/dev/null
            conda activate old
            pip install --quiet humanize
        """,
        run="""
            set -e
            python -c 'import cowsay'
            source ~/miniconda3/etc/profile.d/conda.sh
            conda activate old
            python -c 'import humanize, sys; print(sys.version_info[:2])'
            conda config --show channels
        """,
    )
    assert machine.up().lines[-3:] == ["(3, 10)", "channels:", "  - conda-forge"]
    machine.run("destroy", "t", "--yes")
    machine.assert_nothing_is_left()
    assert list(machine.home.iterdir()) == []


def test_conda_is_fetched_when_a_nested_script_turns_out_to_call_it(machine):
    machine.write("code/install.sh", 'eval "$(conda shell.bash hook)"; conda activate base; echo $CONDA_DEFAULT_ENV')
    machine.task(workdir="code", run="ls ~ | grep -c mini; bash install.sh")
    lines = machine.up().lines
    assert (lines[0], lines[-1]) == ("0", "base")


def test_the_agent_runs_on_python_3_8(machine):
    conda_forge.ensure(CACHE / "python-3.8", ["python=3.8"], print)
    machine.write("data/file", "mounted")
    machine.task(
        num_nodes=2,
        file_mounts={"/skyiac-test": "data"},
        secrets={"S": "hidden"},
        run="python -V | cut -c-10; pip -V | cut -c-3; cat /skyiac-test/file; echo $S",
        config={"local": {"python": str(CACHE / "python-3.8/bin/python")}},
    )
    machine.up()
    assert machine.run("logs", "t", "--rank", 1, "--tail", 3).lines == ["Python 3.8", "pip", "mounted***"]
    assert ["python3.8" in process.exe() for process in machine.processes("daemon")] == [True, True]
    machine.run("cp", "t:/skyiac-test", "back")
    assert machine.run("ssh", "t", "--", "cat /skyiac-test/file").out == (machine.cwd / "back/file").read_text()
    machine.run("autostop", "t", "-i", 0, "--down")
    machine.run("destroy", "t", "--yes")
    machine.assert_nothing_is_left()


def test_what_runs_on_borrowed_machines_does_so_on_python_3_8(machine):
    conda_forge.ensure(CACHE / "python-3.8", ["python=3.8"], print)
    (machine.bin / "python3").symlink_to(CACHE / "python-3.8/bin/python")
    machine.install("sbatch", "echo 'sbatch: error: no such account' >&2; exit 1")
    host, login_node = RpcClient(Login(), "skyiac.targets.ssh.on_node.host"), RpcClient(Login(), cluster.MODULE)
    assert host.call("lock")["cpus"] and host.call("why_no_mount_namespace") is None
    assert login_node.call("try_out", script="") == {"refusal": "no such account"}
    host.close()
    login_node.close()

    allocation = Allocation(machine.scratch)
    zipfile.ZipFile(io.BytesIO(code_for(cluster.MODULE))).extractall(allocation.code)
    order = {"nodes": 1, "userHome": str(machine.home), "tmpdir": "", "allocationId": "a"}
    Path(allocation.inputs_file).write_text(json.dumps(order))
    keep = allocation.python("from skyiac.targets.slurm.on_node.node_init import main; main()")
    keeper = machine.start_program(["env", "SLURM_PROCID=0", "SLURMD_NODENAME=localhost", *keep, str(allocation.path)])
    eventually(lambda: allocation.record(0))
    knock, node = (
        allocation.python("from skyiac.targets.slurm.on_node.exec_proxy import connect; connect()"),
        allocation.node(0),
    )
    script = f". '{node.profile}'; python -V | cut -c-10; pip -V | cut -c-3"
    assert machine.start_program([*knock, node.agent.folder, "bash", "-c", script]).finish().lines == [
        "Python 3.8",
        "pip",
    ]
    keeper.process.terminate()
    keeper.finish()
