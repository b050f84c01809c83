"""Serves one client over standard input and output. Files are handled here; the rest goes to the daemon."""

from __future__ import annotations

import fcntl
import gc
import os
import pwd
import signal
import socket
import sys
import time
from contextlib import suppress

from ..logs import joblog, retention, shipping
from ..node import control, files, trees
from ..node.paths import ACTIVE, WORKDIR, NodeState, lock, read_json, touch, write_json
from ..node.waiting import Watcher
from ..protocol.wire import HEARTBEAT_SECONDS, USUAL_PIPE_BYTES, AgentError, Channel, Message, relay, widen_pipe
from ..run import shell

_POSTPONE_AUTOSTOP = ("configure", "sync", "stage", "put", "get", "rclone", "queue", "save_output", "send_output")


def main(state: NodeState) -> None:
    # As an exception, it lets a transfer remove its unfinished file.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    gc.set_threshold(100_000)  # a large sync makes many objects, and no cycles
    channel = Channel(sys.stdin.buffer, sys.stdout.buffer)
    try:
        _Session(state, channel).serve()
    except (ConnectionError, SystemExit):
        pass
    except (AgentError, OSError) as error:
        # The session ends here, because the client may be in the middle of sending.
        with suppress(ConnectionError):
            channel.send({"error": str(error)})
    os._exit(0)  # skips flushing to a client that has gone


class _Session:
    def __init__(self, state: NodeState, channel: Channel) -> None:
        self._state, self._channel = state, channel

    def serve(self) -> None:
        handlers = {
            "jobs": self._jobs,
            "queue": self._queue,
            "renew": self._renew,
            "compare": self._compare,
            "sync": self._sync,
            "setup": self._setup,
            "save_output": self._save_output,
            "send_output": self._send_output,
            "output_saved": self._output_saved,
            "hold": self._hold,
            "log": self._log,
            "log_files": self._log_files,
            "put": self._put,
            "get": self._get,
            "exists": self._exists,
            "forward": self._forward,
            "introduce": self._introduce,
            "user": self._user,
            "rclone": self._rclone,
            "restore": self._restore,
        }
        held = None
        while True:
            request = self._channel.receive()[0]
            operation = request.pop("op")
            if operation in _POSTPONE_AUTOSTOP and held is None:
                held = lock(self._state.client_at_work, fcntl.LOCK_SH)
            if operation == "stage":
                request["environment"] = dict(os.environ)
            if operation in handlers:
                self._channel.send(handlers[operation](request))
            else:
                self._channel.send(control.call(self._state, operation, **request))

    def _jobs(self, request: Message) -> Message:
        records = [read_json(self._state.job(job_id).record) for job_id in request["ids"]]
        unshipped = shipping.problems(self._state, request["ids"])
        return {"jobs": [self._with_size(record) for record in records if record], "unshipped": unshipped}

    def _with_size(self, record: Message) -> Message:
        return {**record, "log_bytes": joblog.total_bytes(self._state.job(record["id"]).logs)}

    def _introduce(self, request: Message) -> Message:
        """Gives a parcel the addresses that it may be waiting for."""
        write_json(self._state.peers_file, request["addresses"])
        return {"opened": os.path.exists(self._state.deferred_job_opened)}

    def _user(self, request: Message) -> Message:
        try:
            return {"name": pwd.getpwuid(os.getuid()).pw_name}
        except KeyError:
            message = f"User {os.getuid()} is not in /etc/passwd, which sshd needs. Run as a user that the image has."
            raise AgentError(message) from None

    def _rclone(self, request: Message) -> Message:
        """A node with no way out asks for the package, which then follows."""
        from ..storage import programs

        folder = self._state.settings()["programs"] or self._state.programs
        if not request.get("is_sent"):
            try:
                programs.rclone(folder, request["channel"])
            except programs.UnreachableChannel:
                return {"wanted": True}
            return {"wanted": False}
        path = os.path.join(self._state.folder, f"package.{os.getpid()}")
        files.place(self._channel, files.Entry(path, files.FILE, 0o600, 0, ""), path)
        with open(path, "rb") as package:
            os.unlink(path)
            programs.install(package, folder)
        return {}

    def _restore(self, request: Message) -> Message:
        return {"failure": shell.restore_storage(self._state, self._state.settings(), request["logins"])}

    def _queue(self, request: Message) -> Message:
        """What a client needs to add a job: those that are active, and any beyond the last that it knows."""
        records = self._state.job_records()
        active = [record for record in records if record["status"] in ACTIVE]

        def spec_of(record: Message) -> Message:
            return dict(read_json(self._state.job(record["id"]).spec, {}))

        def needs_secrets(record: Message) -> bool:
            return bool((record["phases"] or record["server"]) and spec_of(record).get("secret_names"))

        return {
            "last": max(self._state.job_ids(), default=0),
            "active": [
                {
                    "id": record["id"],
                    "generation": record.get("generation", 0),
                    "is_server": bool(record["server"]) and not record["ending"],
                }
                for record in active
            ],
            "needing_secrets": [record["id"] for record in active if request.get("secrets") and needs_secrets(record)],
            "unknown": [spec for record in records if record["id"] > request["known"] and (spec := spec_of(record))],
        }

    def _renew(self, request: Message) -> Message:
        control.replace_daemon(self._state)
        return {}

    def _compare(self, request: Message) -> Message:
        from ..workdir import pending_sync

        exclusive_lock = lock(self._state.sync_lock, fcntl.LOCK_EX)
        try:
            return pending_sync.compare(self._state, request)
        finally:
            os.close(exclusive_lock)

    def _sync(self, request: Message) -> Message:
        """With jobs `ahead`, the files wait for the turn of the request's `job`."""
        from ..workdir import pending_sync, sync

        exclusive_lock = lock(self._state.sync_lock, fcntl.LOCK_EX)
        try:
            if request.get("ahead"):
                return pending_sync.receive(self._channel, self._state, request)
            pending_sync.clear(self._state)
            return sync.receive(self._channel, self._state, self._state.settings(), request)
        finally:
            os.close(exclusive_lock)

    def _setup(self, request: Message) -> Message:
        from ..run.setup_evidence import why_outdated

        return {"outdated": why_outdated(self._state, control.call(self._state, "hello")["boot"])}

    def _save_output(self, request: Message) -> Message:
        from ..workdir.output import Output

        facts = (output := Output(self._state)).facts
        if facts["files"]:
            output.require_small_enough()
            output.save_in(request["folder"])
        return facts

    def _send_output(self, request: Message) -> Message:
        from ..workdir.output import Output

        (output := Output(self._state)).require_small_enough()
        output.send(self._channel)
        return {}

    def _output_saved(self, request: Message) -> Message:
        from ..workdir.output import note_saved

        note_saved(self._state, request["digest"])
        return {}

    def _hold(self, request: Message) -> Message:
        touch(self._state.has_unsaved_output)
        return {}

    def _log(self, request: Message) -> Message:
        """Sends output, and the job's record whenever it changes. The reply comes after the last byte."""
        job, rank = self._state.job(request["job"]), request["rank"]
        offset, skip = request["offset"], 0
        if request["tail"] is not None:
            offset, skip = joblog.tail(job.logs, request["tail"], rank)
        self._channel.send({"start": offset} if not skip else {})
        sent = None
        spoke = checked = time.monotonic()
        with Watcher(job.folder, job.logs) as watcher:
            while True:
                record = read_json(job.record)  # read first, so that no output can follow an ended job
                if record and not record.get("notes") and (note := read_json(job.setup_note)):
                    record["notes"] = [note]  # the record gets it only once the setup has ended
                end = joblog.end_offset(job.logs)
                if end > offset or record != sent:
                    spoke = time.monotonic()
                    watcher.reset()
                if record and record != sent and record["status"] in ACTIVE:
                    self._channel.send({"job": record})
                for chunk in joblog.read(job.logs, offset, end, rank, skip):
                    if len(chunk.data) >= USUAL_PIPE_BYTES:
                        widen_pipe(sys.stdout.fileno())
                    self._channel.send({"log": [chunk.phase, chunk.rank, chunk.offset, chunk.end_byte]}, chunk.data)
                sent, offset, skip = record, max(offset, end), 0
                if not (request["follow"] and record and record["status"] in ACTIVE):
                    notes = retention.notes_on(job.logs) or shipping.problems(self._state, [request["job"]])
                    return {"end": record, "notes": notes}
                if time.monotonic() - spoke >= HEARTBEAT_SECONDS:
                    self._channel.send({"heartbeat": True})
                    spoke = time.monotonic()
                if time.monotonic() - checked >= 1:  # without a daemon, the job's end would never be written
                    control.call(self._state, "hello")
                    checked = time.monotonic()
                if watcher.wait([sys.stdin.fileno()]):
                    raise ConnectionError("the client has gone")

    def _log_files(self, request: Message) -> Message:
        trees.send_tree(self._channel, self._state.job(request["job"]).logs + "/.")
        return {}

    def _path(self, written: str) -> str:
        """As a job would see it."""
        shell.enter_node(self._state, self._state.settings())
        return os.path.join(os.path.expanduser(WORKDIR), os.path.expanduser(written) or ".")

    def _put(self, request: Message) -> Message:
        return {"copied": trees.receive_tree(self._channel, self._path(request["path"]))}

    def _exists(self, request: Message) -> Message:
        return {"exists": os.path.exists(self._path(request["path"]))}

    def _get(self, request: Message) -> Message:
        trees.send_tree(self._channel, self._path(request["path"]))
        return {}

    def _forward(self, request: Message) -> Message:
        """Carries one TCP connection."""
        lock(self._state.shell_open, fcntl.LOCK_SH)
        settings = self._state.settings()
        hosts = [settings["nodes"][settings["rank"]]["address"], "localhost"]
        if hosts[0].startswith("127.") and request["port"] == request["listener"]:
            hosts.pop()  # on this machine that is the forwarder itself
        connection = _connect(hosts, request["port"])
        self._channel.send({})
        relay(connection, self._channel)
        raise ConnectionError("the connection has ended")


def _connect(hosts: list[str], port: int) -> socket.socket:
    for host in hosts:
        with suppress(OSError):
            return socket.create_connection((host, port))
    raise AgentError(f"Nothing listens on port {port} of the node.")
