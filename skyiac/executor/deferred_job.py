"""Packs a job, with its secrets and uploads, for nodes that have not started."""

from __future__ import annotations

import gzip
import io
import math
import os
from collections.abc import Mapping, Sequence
from typing import IO, TYPE_CHECKING, cast

from skyiac.agent.node.files import FILE
from skyiac.agent.protocol.wire import Channel, Message
from skyiac.executor.bundle import bundle
from skyiac.executor.launch import SyncScope, own_settings, send_file, settings_for, sync_request
from skyiac.executor.upgrade import new_certificate
from skyiac.targets.api.nodes import Node
from skyiac.targets.api.target import DeferredJobs
from skyiac.uploads.manifest import Manifest

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

    from skyiac.agent.protocol.messages import DeferredOrder, JobOrder, Settings, StagingObject

PEERS_SECONDS = 3600
"""A node waits this long for the others, unless the task sets a longer timeout."""

_ORDER_BYTES = 16384
"""This much room is reserved for the parts of the order that are known only once the job has its id."""


class _FullError(Exception):
    pass


class _Bounded(io.BytesIO):
    def __init__(self, room: float) -> None:
        super().__init__()
        self.room = room

    def write(self, data: ReadableBuffer) -> int:
        if self.tell() > self.room:
            self.room = math.inf  # gzip still writes as it closes
            raise _FullError
        return super().write(data)


def fits(deferred_jobs: DeferredJobs, manifest: Manifest, job: Message) -> bool:
    """True if the job and its uploads fit in a deferred job. It stops reading the uploads once they do not."""
    room = deferred_jobs.limit - len(bundle()) - _ORDER_BYTES
    try:
        return len(_packed({"sync": sync_request(manifest, SyncScope()), "job": job}, manifest, room)) <= room
    except _FullError:
        return False


def leave(
    deferred_jobs: DeferredJobs,
    nodes: Sequence[Node],
    settings: Message,
    manifest: Manifest,
    job: Message | None,
    timeout: int | None,
    staging_object: StagingObject | None = None,
) -> None:
    """Leaves a job for nodes that have not started. With a `staging_object`, the uploads are there instead."""
    manifest = Manifest() if staging_object else manifest
    key = os.urandom(32)
    # The head cannot pick a port and tell the others, so this picks one below the kernel's ephemeral range.
    link: Settings = {"key": key.hex(), "head_port": 20000 + int.from_bytes(os.urandom(2)) % 9000}
    if len(nodes) > 1:
        link["certificate"] = new_certificate()
    order: DeferredOrder = {
        "settings": {**settings_for(nodes[0], nodes, settings), **link},
        "by_rank": list(map(own_settings, nodes)),
        "hosts": deferred_jobs.host_names(nodes),
        "patience": max(timeout or 0, PEERS_SECONDS),
        "sync": sync_request(manifest, SyncScope()),
        "job": cast("JobOrder | None", job),
        "detour": staging_object,
    }
    deferred_jobs.leave(nodes, bundle(), _packed(order, manifest))


def _packed(order: Mapping[str, object], manifest: Manifest, room: float = math.inf) -> bytes:
    packed = _Bounded(room)
    _pack(order, manifest, packed)
    return packed.getvalue()


def pack_uploads(manifest: Manifest, file: IO[bytes]) -> None:
    _pack({"sync": sync_request(manifest, SyncScope())}, manifest, file)


def _pack(order: Mapping[str, object], manifest: Manifest, packed: IO[bytes]) -> None:
    with gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=6) as frames:
        channel = Channel(io.BytesIO(), cast(IO[bytes], frames))
        channel.send(order, flush=False)
        for entry in manifest.entries:
            if entry.kind == FILE:
                send_file(channel, manifest, entry)
