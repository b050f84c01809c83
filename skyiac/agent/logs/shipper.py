"""The head's shipper process sends new lines to the collector, and ends when there have been none for a while."""

from __future__ import annotations

import codecs
import json
import os
import re
import time
from contextlib import suppress
from typing import Iterator, NamedTuple

from ..node.paths import NodeState, read_json, remove, write_json
from ..node.waiting import backoff
from ..protocol.wire import AgentError, Message
from . import joblog, shipping
from .collector import Collector

LONGEST_LINE_BYTES = 32 << 10
"""Longer lines are split, since both log stores take 256 KB and JSON may write one byte as six."""

_MOST_LINES = 2000


class Line(NamedTuple):
    start: int
    text: str


def cut(data: bytes, *, with_unfinished: bool, is_all: bool) -> tuple[list[Line], int]:
    """Returns the lines, and how many bytes they used. `is_all` says that no more data will ever follow."""
    lines: list[Line] = []
    used = 0
    while used < len(data) and len(lines) < _MOST_LINES:
        end = data.find(b"\n", used, used + LONGEST_LINE_BYTES) + 1
        is_whole = end > 0
        if not is_whole:
            end = min(len(data), used + LONGEST_LINE_BYTES)
            if end - used < LONGEST_LINE_BYTES and not (with_unfinished or is_all):
                break
        text, length = codecs.utf_8_decode(data[used:end], "replace", is_whole or (is_all and end == len(data)))
        if not length:
            break
        # As on a terminal, only the last state of a progress bar is kept.
        if (shown := text.rstrip("\r\n").rpartition("\r")[2]).strip():
            lines.append(Line(used, shown))
        used += length
    return lines, used


_ROUND_SECONDS = 0.5
_IDLE_SECONDS = 60
_UNFINISHED_SECONDS = 10
"""An unfinished line is sent after waiting this long for its end."""
_READ_BYTES, _BATCH_BYTES, _BATCH_LINES = 256 << 10, 1 << 20, 4000
_BEHIND_BYTES = 64 << 10
"""With less than this to send, the shipper sleeps between rounds, so that a trickle makes few requests."""
_OLDEST_NS = 13 * 86400 * 10**9
"""Timestamps are at most this old, since CloudWatch drops events that are 14 days old."""
_STREAM = re.compile(r"(setup|run)(?:-(\d+))?\.log")


class _Piece(NamedTuple):
    job: int
    name: str
    position: tuple[int, int]
    """The offset and the timestamp from which to resume, once the log store has this piece."""
    size: int
    stream: str
    records: list[Message]


class _Shipper:
    def __init__(self, state: NodeState, order: Message, collector: Collector) -> None:
        self._state, self._order, self._collector = state, order, collector
        self._progress: dict[int, Message] = {}
        self._waiting_since: dict[tuple[int, str], float] = {}

    def ship(self, *, is_flushing: bool) -> bool:
        """Sends a piece of every stream, so that no rank delays another. Returns whether there was any."""
        batch: list[_Piece] = []
        has_sent = False
        for job_id in self._state.job_ids():
            for piece in self._pieces(job_id, is_flushing):
                batch.append(piece)
                has_sent = True
                lines = sum(len(queued.records) for queued in batch)
                if sum(queued.size for queued in batch) >= _BATCH_BYTES or lines >= _BATCH_LINES:
                    self._send(batch)
                    batch = []
        self._send(batch)
        return has_sent

    def _pieces(self, job_id: int, is_flushing: bool) -> Iterator[_Piece]:
        if job_id not in self._progress:
            self._progress[job_id] = shipping.read_progress(self._state, job_id)
        folder = self._state.job(job_id).logs
        if self._progress[job_id]["is_done"] or not os.path.isdir(folder):
            return
        # This is checked first, so that no output can follow the last read.
        has_ended = shipping.has_ended(self._state, job_id)
        streams = filter(None, map(_STREAM.fullmatch, sorted(os.listdir(folder), reverse=True)))
        pieces = (self._piece(job_id, stream, is_last=has_ended or is_flushing) for stream in streams)
        is_done = has_ended
        for piece in filter(None, pieces):
            is_done = False
            yield piece
        if is_done:
            self._progress[job_id]["is_done"] = True
            self._save(job_id)

    def _piece(self, job_id: int, stream: re.Match[str], *, is_last: bool) -> _Piece | None:
        folder, name, phase, rank = self._state.job(job_id).logs, stream[0], stream[1], int(stream[2] or 0)
        offset, stamp = self._progress[job_id]["streams"].get(name, (0, 0))
        if not (data := joblog.read_stream(folder, phase, rank, offset, _READ_BYTES)):
            return None
        waited = time.monotonic() - self._waiting_since.setdefault((job_id, name), time.monotonic())
        is_the_end = len(data) < _READ_BYTES
        lines, used = cut(
            data,
            with_unfinished=is_the_end and waited > _UNFINISHED_SECONDS and b"\n" not in data,
            is_all=is_the_end and is_last,
        )
        if not used:
            return None
        # Each line is a nanosecond later than the one before, so that the store keeps their order.
        stamp = max(stamp, os.stat(os.path.join(folder, name)).st_mtime_ns, time.time_ns() - _OLDEST_NS)
        labels = {**self._order["labels"], "job": str(job_id), "rank": str(rank), "phase": phase}
        records = [self._record(line.text, offset + line.start, stamp + n, labels) for n, line in enumerate(lines)]
        position = (offset + used, stamp + len(lines))
        return _Piece(job_id, name, position, used, f"job-{job_id}/rank-{rank}", records)

    def _record(self, text: str, byte: int, stamp: int, labels: dict[str, str]) -> Message:
        if self._order["has_labels"]:
            attributes = _attributes({**self._order["own_labels"], **labels, "byte": str(byte)})
            return {"timeUnixNano": str(stamp), "body": {"stringValue": text}, "attributes": attributes}
        tags = {"tags": self._order["own_labels"]} if self._order["own_labels"] else {}
        document = json.dumps({"message": text, **labels, "byte": byte, **tags}, ensure_ascii=False)
        return {"timeUnixNano": str(stamp), "body": {"stringValue": document}}

    def _send(self, batch: list[_Piece]) -> None:
        resource_logs = [
            {
                "resource": {"attributes": _attributes({"service.name": piece.stream})},
                "scopeLogs": [{"logRecords": piece.records}],
            }
            for piece in batch
            if piece.records
        ]
        if resource_logs:
            self._collector.send(resource_logs)
        for piece in batch:
            self._progress[piece.job]["streams"][piece.name] = piece.position
            self._waiting_since.pop((piece.job, piece.name), None)
        for job_id in {piece.job for piece in batch}:
            self._save(job_id)

    def _save(self, job_id: int) -> None:
        with suppress(OSError):  # lines that report a full disk should still be sent
            write_json(shipping.progress_file(self._state, job_id), self._progress[job_id])


def _attributes(values: dict[str, str]) -> list[Message]:
    return [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]


def _rest(files: shipping.ShippingFiles, order: Message, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(min(seconds, _ROUND_SECONDS))
        if time.monotonic() >= deadline or os.path.exists(files.hurry) or read_json(files.order) != order:
            return


def main(state: NodeState) -> None:
    files = shipping.ShippingFiles(state)
    if (order := read_json(files.order)) is None:
        return
    os.chdir(files.folder)
    os.nice(10)
    collector = Collector(files, order)
    shipper, delays, busy_at = _Shipper(state, order, collector), backoff(1, 60), time.monotonic()
    try:
        while read_json(files.order) == order and time.monotonic() - busy_at < _IDLE_SECONDS:
            try:
                collector.start()
                has_sent = shipper.ship(is_flushing=os.path.exists(files.hurry))
            except (AgentError, OSError) as error:
                with suppress(OSError):
                    write_json(files.problem, str(error))
                _rest(files, order, next(delays))
                busy_at = time.monotonic() if shipping.backlog(state) else busy_at
                continue
            remove(files.problem)
            if has_sent:
                delays, busy_at = backoff(1, 60), time.monotonic()
            if not (has_sent and sum(shipping.backlog(state).values()) > _BEHIND_BYTES):
                _rest(files, order, _ROUND_SECONDS)
    finally:
        collector.stop()
