"""Real agents in folders, which the executor reaches without the engine, and a tap for the link between two."""

import shutil
import socket
import subprocess
import sys
import threading
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

from skyiac.agent.logs import joblog
from skyiac.agent.node.paths import ACTIVE, NodeState, read_json
from skyiac.agent.protocol.wire import Channel
from skyiac.executor import launch
from skyiac.executor.connection import Connection, connected
from skyiac.state.approval import JobSpec
from skyiac.transport import SubprocessTransport
from tests.support import ROOT, eventually, kill

SETTINGS = {"hooks": [], "envs": {}, "mounts": [], "storage": [], "autostop": None}


class Cluster:
    """It is also the target that the executor connects through."""

    def __init__(self, machine, size=2):
        self._machine, self._last_job = machine, 0
        self.nodes = [self.new_node(rank, f"n{rank}") for rank in range(size)]

    def new_node(self, rank, name):
        for part in ("agent", "home"):
            (self._machine.root / name / part).mkdir(parents=True)
        unused = dict.fromkeys(("profile", "mount_root", "installer", "programs"))
        folder = str(self._machine.root / name / "agent")
        site = SimpleNamespace(python=sys.executable, folder=folder, halt_commands={}, **unused)
        return SimpleNamespace(id=name, name=name, rank=rank, address="127.0.0.1", cpus=4, gpus=[], agent_location=site)

    def _environment(self, node):
        home = Path(node.agent_location.folder).with_name("home")
        return self._machine.env | {"HOME": str(home), "SKYIAC_NODE": node.agent_location.folder}

    def connect(self, node):
        return SubprocessTransport(self._environment(node))

    def connected(self):
        return connected(self, self.nodes)

    def connection(self, rank):
        return Connection(self, self.nodes[rank])

    def start_agent(self, rank, package=ROOT, **edits):
        """Starts a node's daemon from another copy of skyiac. `edits` are lines to append to its protocol modules."""
        folder = self.nodes[rank].agent_location.folder
        code = Path(folder, "code-other")
        shutil.copytree(package / "skyiac/agent", code / "skyiac_agent", dirs_exist_ok=True)
        (code / "__main__.py").write_text("from skyiac_agent.main import main\nmain()\n")
        for module, line in edits.items():
            with (code / f"skyiac_agent/protocol/{module}.py").open("a") as file:
                file.write(f"{line}\n")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": self._environment(self.nodes[rank])}
        with (
            subprocess.Popen([sys.executable, "-I", "-S", code, "session", folder], **pipes) as session,
            closing(Channel(session.stdout, session.stdin)) as channel,
        ):
            channel.call("hello")

    def configure(self):
        with self.connected() as connections:
            launch.configure(connections, SETTINGS)

    def configure_as_the_release_did(self):
        with self.connected() as (head, worker):
            reply = head.call("configure", settings=launch.settings_for(head.node, self.nodes, SETTINGS))
            worker.call("configure", settings=launch.settings_for(worker.node, self.nodes, SETTINGS | reply))

    def settings(self, rank):
        return read_json(f"{self.nodes[rank].agent_location.folder}/settings.json")

    def daemon(self, rank):
        [process] = self._machine.processes("daemon", f"/{self.nodes[rank].name}/")
        return process

    def daemons(self):
        return [self.daemon(node.rank) for node in self.nodes]

    def restart_daemon(self, rank):
        kill([self.daemon(rank)])
        self.connection(rank).close()

    def submit(self, run, secrets=None, **fields):
        self._last_job += 1
        secrets, variables = secrets or {}, {"MARKS": str(self._machine.marks)}
        spec = JobSpec(run=run, secret_names=tuple(secrets), **{"num_nodes": len(self.nodes)} | fields)
        with self.connected() as connections:
            launch.submit(connections, launch.job_order(self._last_job, spec, variables, secrets))
        return self._last_job

    def record(self, job_id):
        with self.connection(0) as head:
            return head.call("jobs", ids=[job_id])["jobs"][0]

    def output(self, job_id, rank):
        """Returns what the head has of one rank's output."""
        return joblog.read_stream(
            NodeState(self.nodes[0].agent_location.folder).job(job_id).logs, "run", rank, 0
        ).decode()

    def finish(self, job_id):
        eventually(lambda: self.record(job_id)["status"] not in ACTIVE)
        return self.record(job_id)["status"]


class Tap:
    """Relays connections to a port on this machine, and keeps all that passes. `edit` may change it on the way."""

    def __init__(self, port, edit=lambda data: data):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.seen, self._edit = self._listener.getsockname()[1], bytearray(), edit
        threading.Thread(target=self._accept, args=(port,), daemon=True).start()

    def _accept(self, port):
        while True:
            try:
                near = self._listener.accept()[0]
            except OSError:
                return
            threading.Thread(target=self._relay, args=(near, port), daemon=True).start()

    def _relay(self, near, port):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            back = threading.Thread(target=self._copy, args=(far, near), daemon=True)
            back.start()
            self._copy(near, far)
            back.join()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.seen += data
                sink.sendall(self._edit(data))
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
