"""One real agent in a folder, spoken to as a client does, without the engine or the command line."""

import hashlib
import io
import subprocess
import sys
import zipfile

from skyiac.agent.logs import joblog
from skyiac.agent.node.paths import ACTIVE, NodeState
from skyiac.agent.protocol.wire import Channel
from skyiac.executor.bundle import bundle
from skyiac.state.approval import JobSpec
from tests.support import eventually

WORKDIR = "~/sky_workdir"


class Node:
    def __init__(self, machine):
        self.home, folder = machine.home, machine.root / "agent"
        self.workdir, self.state, self.last = self.home / "sky_workdir", NodeState(str(folder)), 0
        self.secrets = {}
        zipfile.ZipFile(io.BytesIO(bundle())).extractall(folder / "code")
        argv = [sys.executable, "-I", "-S", folder / "code", "session", folder]
        environment = machine.env | {"SKYIAC_NODE": str(folder), "MARKS": str(machine.marks)}
        self._session = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.channel = Channel(self._session.stdout, self._session.stdin)
        own = {"id": "n", "address": "127.0.0.1", "cpus": 4, "gpus": []}
        unused = dict.fromkeys(("profile", "mount_root", "autostop", "installer", "programs"))
        plain = {"hooks": [], "envs": {}, "mounts": [], "storage": [], "halt_commands": {}, "drain_seconds": 60}
        self.configure(rank=0, nodes=[own], **unused, **plain)

    def configure(self, **settings):
        self.channel.call("configure", settings=settings)

    def mount(self, mode, folder, destination=""):
        folder.mkdir(exist_ok=True)
        unused = {"remote": None, "sub_path": None, "is_disk": False, "read_only": False}
        self.configure(storage=[{"destination": destination, "mode": mode, "folder": str(folder), **unused}])

    def sync(self, files, restore=True, **more):
        """Syncs `files`, which maps each name to its text, and returns the node's notes."""
        folders = {f"{WORKDIR}/{name}".rsplit("/", up)[0] for name in files for up in range(1, name.count("/") + 2)}
        entries = [[folder, "folder", 0o755, 0, ""] for folder in folders | {WORKDIR}]
        entries += [
            [f"{WORKDIR}/{name}", "file", 0o644, len(text), hashlib.sha256(text.encode()).hexdigest()]
            for name, text in files.items()
        ]
        request = {"entries": sorted(entries), "roots": [WORKDIR], "replacing": [], "prune": None, "spare": []}
        for index in self.channel.call("sync", **request, restore=restore, **more)["wanted"]:
            self.channel.send({}, files[request["entries"][index][0].removeprefix(f"{WORKDIR}/")].encode())
        return " ".join(self.channel.receive()[0]["notes"])

    def submit(self, generation=0, **fields):
        self.last += 1
        spec = JobSpec(setup_key=fields.get("setup", "key"), **fields).model_dump()
        facts = {"id": self.last, "uid": "uid", "variables": {}, "generation": generation}
        self.channel.call("stage", spec=spec | facts, secrets=self.secrets)
        self.channel.call("submit", job=self.last)
        return self.last

    def record(self, job_id):
        return self.channel.call("jobs", ids=[job_id])["jobs"][0]

    def finish(self, job_id):
        """Returns the job's record, with its output."""
        eventually(lambda: self.record(job_id)["status"] not in ACTIVE)
        logs = self.state.job(job_id).logs
        output = b"".join(chunk.data for chunk in joblog.read(logs, 0, joblog.end_offset(logs)))
        return {**self.record(job_id), "output": output.decode()}

    def run(self, **fields):
        return self.finish(self.submit(**fields))

    def kept(self):
        """Returns the content of each file in ~/sky_kept, by its former path."""
        found = ((top, path) for top in self.home.glob("sky_kept/*") for path in top.rglob("*"))
        return {
            str(path.relative_to(top)): f"-> {path.readlink()}" if path.is_symlink() else path.read_text()
            for top, path in found
            if path.is_symlink() or path.is_file()
        }

    def close(self):
        self.channel.close()
        self._session.wait()
