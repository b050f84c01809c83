"""Records what this release stores for a stack that is at work, as a file in `stored/`.

Name a target's `record_state.py` to pytest, in its lab. A file that is there is never written again.
"""

import json
import re
import socket
from pathlib import Path

import skyiac
from skyiac.plans.file import SavedPlan
from skyiac.targets.hosts.on_node.probes import own_python

STORED = Path(__file__).with_name("stored")
_LEFT_OUT = (".pulumi/backups/", ".pulumi/history/", ".pulumi/locks/", ".bak", ".attrs", "passphrase", "/lock")


def record(machine, target, resources):
    path = STORED / f"{skyiac.__version__}-{target}.json"
    assert not path.exists(), "raise the version first"
    tasks = {
        "done": {"run": "cat input; echo $TOKEN", "workdir": "code", "secrets": {"TOKEN": None}},
        "running": {"run": "sleep 3600", "after": ["done"], "resources": {"job_recovery": "FAILOVER"}},
        "waiting": {"run": "true", "after": ["running"], "workdir": "code"},
    }
    machine.write("code/input", "uploaded\n")
    machine.write("s.yaml", json.dumps({"defaults": {"resources": resources}, "tasks": tasks}))
    machine.env |= {"LOGNAME": "user", "TOKEN": "hunter2"}
    running = machine.start("up", "s.yaml", "--yes", "--secret", "TOKEN").wait_for("running: submitted job 1")
    running.press_ctrl_c().finish(None)
    jobs = [(job["task"], job["status"]) for job in machine.json("queue", "s")["jobs"]]
    assert jobs[0] == ("done", "SUCCEEDED") and jobs[1][0] == "running"
    machine.run("plan", "s.yaml", "--destroy", "--out", "s.plan")

    def plain(text):
        """Without what is this machine's own."""
        own = {str(machine.root): "/home/user", own_python(): "/usr/bin/python3", f'{socket.gethostname()}"': 'host"'}
        for old, new in own.items():
            text = text.replace(old, new)
        return re.sub(r"project:///[^\"]*/site-packages/|project:///[^\"]*/(?=skyiac/engine)", "project:///", text)

    def files_in(folder):
        paths = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
        kept = (name for name in paths if not any(part in name for part in _LEFT_OUT))
        return {name: plain(paths[name].read_bytes().decode("latin-1")) for name in kept}

    work = files_in(machine.cwd)
    work["s.plan"] = SavedPlan.model_validate_json(work["s.plan"]).encoded().decode()
    path.write_text(
        json.dumps({"state": files_in(machine.data / "state"), "work": work, "home": _settings(machine)}, indent=0)
        + "\n"
    )
    machine.run("destroy", "s", "--yes")


def _settings(machine):
    pools = machine.home / ".sky/ssh_node_pools.yaml"
    return {".sky/ssh_node_pools.yaml": pools.read_text()} if pools.exists() else {}
