import json
import re

from tests.lab.hosts.world.apptainer import IMAGE_URL
from tests.support import HOSTILE, eventually, until

TAKE_ALL = "sbatch --parsable --nodes=2 --exclusive --output=/dev/null --chdir=/tmp --time=30 --wrap='sleep 999'"
CHECKPOINTING = """
trap 'echo saved $SKYIAC_ATTEMPT >> /ckpt/log; exit 1' TERM
echo attempt $SKYIAC_ATTEMPT; touch "$MARKS/attempt-$SKYIAC_ATTEMPT"
until [ -e "$MARKS/go" ]; do sleep 0.05; done
cat /ckpt/log
"""


def job_id(user):
    return user.on("login", "squeue --me --noheader --format=%i").strip()


def test_on_the_login_node_a_task_gets_what_its_plan_shows_and_no_more(on_login):
    on_login.env |= {"AWS_SECRET_ACCESS_KEY": "marker", "SBATCH_PARTITION": "short"}
    (on_login.cwd / "data").mkdir()
    on_login.task(
        resources={"infra": "slurm", "accelerators": "H100", "cpus": 2, "memory": 1, "max_duration": "2h"},
        num_nodes=2,
        config={"slurm": {"sbatch_options": {"comment": HOSTILE}, "pricing": {"accelerators": {"H100": 2.5}}}},
        artifacts=["result"],
        run="""
        echo $(hostname) $CUDA_VISIBLE_DEVICES $AWS_SECRET_ACCESS_KEY$SLURM_NTASKS | tee result
        if [ $SKYPILOT_NODE_RANK = 0 ]; then srun --overlap --ntasks=4 --ntasks-per-node=2 true; fi
        """,
    )
    # Slurm picks the devices, and the first of each node is taken.
    on_login.on("login", TAKE_ALL.replace("--exclusive", "--gres=gpu:1"), user="bob")
    plan = on_login.json("plan", "t.yaml")
    assert plan["cost"]["hourly_usd_after"] == 5 and plan["tasks"][0]["placement"]["region"] == "lab"
    shown = on_login.run("plan", "t.yaml").out
    assert all(line in shown for line in ("#SBATCH --gres=gpu:h100:1", "#SBATCH --time=120", "#SBATCH --mem=1024M"))
    assert sorted(on_login.up().lines) == ["(rank 0) node1 1", "(rank 1) node2 1"]
    job = job_id(on_login)
    [script] = (one["inputs"]["script"] for one in plan["changes"] if one["type"] == on_login.node_type)
    # The job's name, on the second line, is provisional until the state has its id.
    assert on_login.on("login", f"scontrol write batch_script {job} -").splitlines()[2:] == script.splitlines()[2:]
    assert on_login.on("login", f"squeue -j {job} --noheader --format=%P,%l,%k") == f"main,2:00:00,{HOSTILE}\n"
    [gpus] = on_login.json("gpus", "--infra", "slurm")["accelerators"]
    assert (gpus["accelerator"], gpus["total"], gpus["free"]) == ("H100", 4, 0)

    on_login.on("login", f"scontrol update job {job} JobName=renamed")
    assert on_login.status()["status"] == "UP"
    on_login.env["AWS_SECRET_ACCESS_KEY"] = "hunter2"
    nosy = on_login.run(
        "plan", "t.yaml", "--config", "slurm.cluster_configs.lab.workdir=$AWS_SECRET_ACCESS_KEY", code=1
    )
    assert "is not a folder" in nosy.err and "hunter2" not in nosy.err
    on_login.run("destroy", "t", "--yes")
    assert job_id(on_login) == ""
    on_login.run("cp", "t:result", "fetched", "--rank", 1)
    assert (on_login.cwd / "fetched").read_text() == "node2 1\n"
    on_login.run("destroy", "t", "--yes", "--delete-data")
    on_login.on("login", "scancel --me", user="bob")
    on_login.assert_nothing_is_left()


def test_a_detached_job_waits_with_slurms_reason_starts_by_itself_and_gives_the_allocation_back(slurm):
    other = slurm.on("login", TAKE_ALL, user="bob").strip()
    slurm.write("code/input", "uploaded\n")
    fields = {"workdir": "code", "num_nodes": 2, "secrets": {"TOKEN": "hunter2-marker"}}
    slurm.task(**fields, run='echo $(cat input) ${#TOKEN} $(echo $SKYPILOT_NODE_IPS); touch "$MARKS/ran"')
    assert "starts by itself" in slurm.up("t.yaml", "--detach", "--down").err
    following = slurm.start("logs", "t").wait_for("Resources (its nodes are busy). Slurm expects it to start by 2")
    following.press_ctrl_c().finish(None)

    slurm.on("login", f"scancel {other}", user="bob")
    eventually((slurm.marks / "ran").exists)
    eventually(lambda: not slurm.on("login", "find ~/.skyiac -name parcel"), "the secrets to go")
    eventually(lambda: not job_id(slurm), "the allocation to end")
    addresses = f"{slurm.address('node1')} {slurm.address('node2')}"
    assert sorted(slurm.run("logs", "t").lines) == [f"(rank {rank}) uploaded 14 {addresses}" for rank in (0, 1)]
    assert slurm.status()["status"] == "DOWN" and slurm.on("login", "find ~/.skyiac -name sky_workdir") == ""
    assert slurm.on("login", "grep -rl hunter2 ~ || true") == "" and slurm.up("t.yaml", "--down").out == ""
    slurm.run("destroy", "t", "--yes")
    slurm.assert_nothing_is_left()


def test_preemption_a_failed_node_and_the_time_limit_each_lead_to_another_attempt(slurm):
    recovery = {"job_recovery": {"max_restarts_on_time_limit": 1}}
    slurm.task(resources=recovery, volumes={"/ckpt": {"name": "ckpt", "size": 1}}, run=CHECKPOINTING)
    running = slurm.start("up", "t.yaml", "--yes").wait_for("attempt 1")
    slurm.on(
        "login", TAKE_ALL.replace("sleep 999", "true").replace("--nodes", "--partition=urgent --nodes"), user="bob"
    )
    running.wait_for("attempt 2")
    slurm.lose_node(0)
    running.wait_for("attempt 3")
    slurm.on("login", f"scontrol update job {job_id(slurm)} TimeLimit=1", user="root")
    running.wait_for("attempt 4")
    slurm.mark("go")
    finished = running.finish()
    assert finished.lines[-2:] == ["saved 1", "saved 3"]
    reasons = re.findall(r"recovering: job \d (?:.*Slurm job \d+ )?([a-z ]+[a-z])", finished.err)
    assert reasons == ["was preempted", "lost a node", "reached its time limit"]
    assert job_id(slurm) == ""
    slurm.run("destroy", "t", "--yes", "--delete-data")
    slurm.assert_nothing_is_left()


def test_the_scheduler_is_left_in_peace_while_a_sweep_waits_and_while_it_runs(slurm):
    other = slurm.on("login", TAKE_ALL, user="bob").strip()
    task = {
        "resources": {"infra": "slurm/lab", "cpus": 1},
        "envs": {"MARKS": str(slurm.marks)},
        "matrix": {"N": [1, 2, 3]},
    }
    slurm.write("s.yaml", json.dumps({"tasks": {"t": task | {"run": f"echo began $N; {until('go')}"}}}))
    slurm.up("s.yaml", "--detach")
    before = slurm.slurm_calls()
    assert len(slurm.json("status", "s")["stacks"][0]["tasks"]) == 3
    assert slurm.slurm_calls() - before == {"squeue": 1}
    slurm.run("cancel", "s/t-3")
    slurm.on("login", f"scancel {other}", user="bob")
    following = slurm.start("logs", "s/t-1").wait_for("began 1")
    before = slurm.slurm_calls()
    # Time passes, in which a client that polls would ask.
    slurm.on("login", "sleep 3")
    assert slurm.slurm_calls() == before and len(job_id(slurm).split()) == 2
    slurm.mark("go")
    following.finish()
    slurm.run("destroy", "s", "--yes")
    slurm.assert_nothing_is_left()


def test_what_slurm_would_refuse_is_named_before_anything_is_submitted(slurm):
    def error_text(config=None, num_nodes=1, **resources):
        slurm.task(resources=resources, num_nodes=num_nodes, config={"slurm": config or {}}, run="true")
        return slurm.up(code=1).err

    slurm.keep_accounts()
    assert "no partition 'mian'. Did you mean 'main'?" in error_text(infra="slurm/lab/mian")
    assert "main has h100:2" in error_text(accelerators="A100")
    assert "at most 4" in error_text(cpus=64) and "at most 1 node" in error_text(infra="slurm/lab/short", num_nodes=2)
    assert "short allows at most 00:10:00" in error_text(infra="slurm/lab/short", max_duration="1h")
    assert "Invalid account" in error_text({"quota": {"account": "speech"}})
    assert "unrecognized option" in error_text({"sbatch_options": {"colour": "red"}})
    assert "has no Pyxis or Apptainer" in error_text(image_id="docker:python")
    assert "is not a folder that you may write" in error_text({"cluster_configs": {"lab": {"workdir": "/nowhere"}}})
    assert "QOSMaxWallDurationPerJobLimit" in error_text({"quota": {"queue": "debug"}}, max_duration="1h")
    assert slurm.leftovers() == []

    unshared = error_text({"cluster_configs": {"lab": {"workdir": "/var/tmp"}}})
    assert "Name a folder that all nodes share" in unshared and "have been removed" in unshared
    slurm.task(
        config={"slurm": {"quota": {"account": "vision", "queue": "debug"}}},
        resources={"max_duration": 20},
        run="echo $SLURM_JOB_ACCOUNT $SLURM_JOB_QOS",
    )
    assert slurm.up().lines == ["vision debug"] and "sbatch would take it" in slurm.run("check", "t.yaml").out
    slurm.run("destroy", "t", "--yes")
    slurm.assert_nothing_is_left()


def test_a_container_is_pulled_on_the_login_node_and_holds_setup_run_and_shell(slurm):
    slurm.install_apptainer()
    slurm.write("data/file", "uploaded\n")
    slurm.task(
        resources={"image_id": f"docker:{IMAGE_URL.removeprefix('docker://')}"},
        config={"slurm": {"container_mounts": {"/marks": str(slurm.marks)}}},
        file_mounts={"/data": "data"},
        setup="echo installed > ~/package",
        run="ls -d /.singularity.d; cat ~/package /data/file; touch /marks/x 2>/dev/null || echo read-only",
    )
    assert slurm.up().lines == ["/.singularity.d", "installed", "uploaded", "read-only"]
    running, terminal = slurm.start_at_terminal(["sh", "-c", 'exec "$@" >&0', "sh", *slurm.skyiac, "ssh", "t"])
    terminal.answer("Apptainer> ", "sleep 999 & jobs; ls -d /.sing*; kill %1; exit 4")
    running.finish(4)
    assert "/.singularity.d" in terminal.shown() and "job control" not in terminal.shown()
    slurm.run("destroy", "t", "--yes")
    slurm.assert_nothing_is_left()


def test_output_outlasts_an_allocation_that_is_released_or_that_slurm_ends(slurm):
    slurm.task(resources={"job_recovery": "FAILOVER"}, num_nodes=2, run="printf weights-%s $SKYPILOT_NODE_RANK > model")
    assert "saved what was written in the workdir, 2 files" in slurm.up().err and not job_id(slurm)
    assert slurm.run("cp", "t:model", "/dev/stdout", "--rank", 1).out == "weights-1"
    assert not [path for path in slurm.data.rglob("*") if path.is_file() and b"weights-1" in path.read_bytes()]

    slurm.task(run="echo half > model; echo wrote; sleep 300")
    running = slurm.start("up", "t.yaml", "--yes").wait_for("wrote\n")
    slurm.on("login", f"scancel {job_id(slurm)}")
    running.finish(101)
    slurm.run("destroy", "t", "--yes")
    assert slurm.run("cp", "t:model", "/dev/stdout").out == "half\n"
