"""Copies jobs' output to the container's log and their outcomes to its termination message, which outlive it."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from typing import IO

from ..logs import joblog
from ..node.paths import ACTIVE, JobFiles, NodeState, read_json, write_json
from ..protocol.wire import Message

MESSAGE_BYTES = 4096
"""Kubernetes keeps this much of a termination message."""

_FACTS = ("id", "status", "exit_code", "started_at", "ended_at", "detail", "cause")
_HEADING = b"\n==> skyiac: job %d, %s, rank %d, from byte %d <==\n"
_HEADING_PATTERN = re.compile(rb"\n==> skyiac: job (\d+), (setup|run), rank (\d+), from byte (\d+) <==\n")
# The log is rotated at about 10 MB, and only its last part can be read.
_BYTES_BETWEEN_HEADINGS = 1 << 16
_LARGEST_BACKLOG = 8 << 20


class Mirror:
    def __init__(self, state: NodeState, log: IO[bytes], message_file: str) -> None:
        self._state, self._log, self._message_file = state, log, message_file
        self._records: dict[int, Message] = {}
        self._progress: dict[int, tuple[int, int]] = {}
        """For each job, the offset in its log index that has been copied, and the number of bytes before it."""
        self._message = ""
        self._stream: tuple[int, bytes, int, int] | None = None
        self._since_heading = 0

    def update(self) -> None:
        with suppress(OSError):  # a failed copy must not end the node
            for job_id in self._state.job_ids():
                if job_id not in self._records or self._records[job_id]["status"] in ACTIVE:
                    # read before the log, so no output follows an end
                    record = read_json(self._state.job(job_id).record)
                    self._copy(job_id)
                    self._records.update({job_id: record} if record else {})
            self._log.flush()
            if self._records and (message := _summary(list(self._records.values()))) != self._message:
                with open(self._message_file, "w") as file:
                    file.write(message)
                self._message = message

    def copy_hooks(self) -> None:
        """Copies the hooks' output for a person who reads the container's log.

        It appears as job 0, which no client reads.
        """
        with suppress(OSError):
            for name in sorted(os.listdir(self._state.hooks), key=int):
                logs = JobFiles(os.path.join(self._state.hooks, name)).logs
                self._log.write(_HEADING % (0, b"run", 0, 0) + f"skyiac: hook {name} printed:\n".encode())
                self._log.write(joblog.read_stream(logs, "run", 0, max(0, joblog.total_bytes(logs) - (1 << 20))))
            self._log.flush()

    def _copy(self, job_id: int) -> None:
        folder = self._state.job(job_id).logs
        offset, copied = self._progress.get(job_id, (0, 0))
        end, total = joblog.end_offset(folder), joblog.total_bytes(folder)
        for chunk in joblog.read(folder, offset, end):
            copied += len(chunk.data)
            if total - copied > _LARGEST_BACKLOG:
                continue
            stream = (job_id, chunk.phase.encode(), chunk.rank, chunk.end_byte - len(chunk.data))
            if stream != self._stream or self._since_heading > _BYTES_BETWEEN_HEADINGS:
                self._log.write(_HEADING % stream)
                self._since_heading = 0
            self._log.write(chunk.data)
            self._stream, self._since_heading = (*stream[:3], chunk.end_byte), self._since_heading + len(chunk.data)
        self._progress[job_id] = end, copied


def _summary(records: list[Message]) -> str:
    """Returns the termination message, with as many of the latest jobs as fit."""
    rows: list[str] = []
    room = MESSAGE_BYTES - len('{"jobs":[]}')
    for record in sorted(records, key=lambda record: -record["id"]):
        facts = (round(value) if isinstance(value, float) else value for value in map(record.get, _FACTS))
        row = json.dumps([value[:200] if isinstance(value, str) else value for value in facts], separators=(",", ":"))
        if (room := room - len(row) - 1) >= 0:
            rows.append(row)
    return '{"jobs":[' + ",".join(rows) + "]}"


def restore(state: NodeState, log: bytes, message: str) -> None:
    """Rebuilds job records and logs in a folder from what a mirror wrote, as far as that was kept."""
    with suppress(ValueError, LookupError, TypeError):  # the message is something else, or was truncated
        for row in json.loads(message)["jobs"]:
            record: Message = dict(zip(_FACTS, row), ending=None)
            os.makedirs(state.job(record["id"]).logs, exist_ok=True)
            write_json(state.job(record["id"]).record, record)
    parts = _HEADING_PATTERN.split(log)[1:]
    copies: dict[int, joblog.Copy] = {}
    for job_id, phase, rank, start, data in zip(*[iter(parts)] * 5):
        if int(job_id) not in copies:
            copies[int(job_id)] = joblog.Copy(state.job(int(job_id)).logs)
        copies[int(job_id)].add(phase.decode(), int(rank), int(start), data)
    for copy in copies.values():
        copy.finish()
