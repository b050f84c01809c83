"""The one process that stays on a node. Sessions reach it through a socket that only its user can open."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
import traceback
from contextlib import closing, suppress

from ..logs import retention, shipping
from ..node import peers, processes, tools
from ..node.paths import CODE, NEVER_PREPARED, NodeState, read_json, remove, touch, write_json
from ..protocol.wire import PROTOCOL, REVISION, AgentError, Channel, Message
from . import autostop, script_runs
from .head import Head
from .script_runs import ScriptRuns
from .worker import Worker

_ROUND_SECONDS = 2
_TRIM_SECONDS = 600


def _maintain_logs(state: NodeState) -> None:
    shipped: set[int] = set()
    trimmed_at, trimmed_to, complaint = 0.0, None, ""
    while True:
        time.sleep(_ROUND_SECONDS)
        try:
            if unshipped := shipping.backlog(state, shipped):
                shipping.start(state)
            if settings := read_json(state.settings_file):
                limits = retention.Limits(**(settings.get("log_limits") or {}))
                if limits != trimmed_to or time.monotonic() - trimmed_at > _TRIM_SECONDS:
                    trimmed_at, trimmed_to = time.monotonic(), limits
                    retention.trim_node(state, limits, time.time(), unshipped)
        except (OSError, ValueError) as error:
            if str(error) != complaint:  # the same one every round would fill the disk
                complaint = str(error)
                traceback.print_exc()


_SHARE_FOR_SCRIPTS = 0.7
"""Of the time that a notice leaves. The rest is for uploads."""
_LINGER_SECONDS = 2
"""For outcomes to reach the head, and a client."""


def main(state: NodeState, listener_descriptor: str) -> None:
    if processes.SPARED in os.environ:
        signal.signal(signal.SIGTERM, lambda *_: None)
    daemon = _Daemon(state)
    threading.Thread(target=_maintain_logs, args=(state,), daemon=True).start()
    threading.Thread(target=daemon.await_notice, daemon=True).start()
    listener = socket.socket(fileno=int(listener_descriptor))
    listener.settimeout(5)
    while os.path.isdir(state.folder):
        with suppress(socket.timeout):
            threading.Thread(target=daemon.serve, args=(listener.accept()[0],), daemon=True).start()
    # The node's folder was deleted by hand, so nothing else will ever end its processes.
    processes.kill_all(processes.NODE_VARIABLE, state.folder)


class _Daemon:
    def __init__(self, state: NodeState) -> None:
        self._state = state
        script_runs.forget_false_starts(state)
        self._runs = ScriptRuns(state)
        self._role: Head | Worker | None = None
        self._configuring = threading.Lock()
        if settings := read_json(state.settings_file):
            self._configure({**settings, "autostop": autostop.with_minimum_idle(settings["autostop"])})

    def await_notice(self) -> None:
        while (seconds := read_json(self._state.notice)) is None:
            time.sleep(0.5)
        try:
            self._leave(seconds * _SHARE_FOR_SCRIPTS)
            time.sleep(_LINGER_SECONDS)
        finally:  # what its jobs leave is then uploaded, while there is time
            autostop.halt(self._state, "down")

    def _leave(self, grace: float) -> None:
        """The head hears of it before any script is stopped, so that no script gets the blame."""
        running = script_runs.running_on(self._state)
        if self._role:
            self._role.leave(grace)
        for run in running:
            script_runs.stop(run, grace)
        if running:
            self._runs.run_hooks("preemption")
        for run in running:
            script_runs.outcome(run)

    def _fence(self, job_id: int) -> None:
        """Returns once nothing of the job runs here, and keeps the node for its next attempt."""
        if os.path.exists(self._state.notice) or (self._role and self._role.is_halting):
            raise AgentError("The node is stopping.")
        with open(self._state.awaited, "w"):
            pass
        own = [run for run in self._state.script_runs() if run.job.folder == self._state.job(job_id).folder]
        for run in own:
            script_runs.stop(run)
        for run in own:
            script_runs.outcome(run)
            if run.phase == "run":  # a setup's processes stay, as it will not run again
                processes.kill_all(processes.SCRIPT_RUN_VARIABLE, run.script)

    def serve(self, connection: socket.socket) -> None:
        with connection, closing(Channel.over(connection)) as channel, suppress(ConnectionError):
            request = channel.receive()[0]
            try:
                reply = self._handle(request.pop("op"), request)
            except (AgentError, OSError) as error:
                reply = {"error": str(error)}
            channel.send(reply)

    def _handle(self, operation: str, request: Message) -> Message:
        if operation == "configure":
            reply = self._configure(request["settings"])
            if isinstance(self._role, Worker):
                self._role.wait_until_joined()
            return reply
        if operation == "hello":
            if isinstance(self._role, Head):
                self._role.catch_up()
            return {"protocol": PROTOCOL, "revision": REVISION, "boot": self._runs.boot}
        if operation == "stage":
            remove(self._state.awaited)
            remove(self._state.has_unsaved_output)
            self._runs.stage(request["spec"], request["secrets"], request["environment"], request.get("logins", {}))
        elif operation == "mount":
            from ..storage.fuse import Fuse

            Fuse(request["folder"], request["point"]).start(request["argv"], request["environment"])
        elif operation == "hooks":
            said = self._runs.run_hooks(request["event"]) if self._role else {}
            return {**said, "unshipped": shipping.flush(self._state)}
        elif operation == "leave":
            self._leave(request["grace"])
        elif operation == "fence":
            self._fence(request["job"])
        elif self._role is None and operation in ("cancel", "lose"):
            pass  # it has no jobs
        elif not isinstance(self._role, Head):
            raise AgentError(NEVER_PREPARED)
        elif operation == "submit":
            self._role.submit(request["job"])
        elif operation == "cancel":
            self._role.cancel(request["jobs"], request["reason"], request.get("cause"))
        elif operation == "lose":
            self._role.lose(request["nodes"])
        else:
            raise AgentError(f"This agent does not know the request '{operation}'.")
        return {}

    def _configure(self, changes: Message) -> Message:
        """Lays changes over the stored settings. The head makes up the key and the port."""
        with self._configuring:
            stored = read_json(self._state.settings_file, {"key": os.urandom(32).hex(), "head_port": 0})
            settings = {**stored, **changes}
            # A limit counts from when it is set, and a new run gets all of it.
            is_new_limit = stored.get("max_minutes", settings.get("max_minutes")) != settings.get("max_minutes")
            starts_anew = settings.pop("starts_anew", False) or is_new_limit
            if "rank" not in settings:
                raise AgentError(NEVER_PREPARED)
            log_key = settings.pop("log_key", None)
            if settings["rank"] == 0:
                shipping.configure(self._state, settings.get("log_store"), log_key)
            if starts_anew or not os.path.exists(self._state.started):
                touch(self._state.started)
                os.utime(self._state.started)
            if settings.get("installer"):
                tools.install_shims(self._state, settings["profile"], settings["installer"])
            if settings.get("peers"):
                peers.make_known(self._state, settings)
            self._role = self._role or (Worker if settings["rank"] else Head)(self._state, self._runs)
            self._role.configure(settings)
            write_json(self._state.settings_file, settings)
            if settings.get("installer") and not os.path.lexists(self._state.code_link):
                os.symlink(CODE, self._state.code_link)
            return {"key": settings["key"], "head_port": settings["head_port"]}
