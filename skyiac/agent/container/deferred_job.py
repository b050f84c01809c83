"""Starts a job that was deferred because its nodes were still queued. Each node does what a client would have done.

A deferred job is a gzipped sequence of frames: the order, and then the content of each file, as `sync` reads them.
"""

from __future__ import annotations

import gzip
import io
import os
import socket
import sys
import time
from contextlib import suppress
from typing import IO, TYPE_CHECKING, cast

from ..node import control, files
from ..node.paths import NodeState, read_json, touch
from ..protocol import operations as ops
from ..protocol.wire import AgentError, Channel
from ..workdir import sync

if TYPE_CHECKING:
    from ..protocol.messages import DeferredOrder, RunnerOrder, Settings, StagingObject


def main(state: NodeState, rank: str, path: str, message_file: str) -> None:
    try:
        with open(path, "rb") as file:
            frames = gzip.GzipFile(fileobj=io.BytesIO(file.read()))
        _open(state, int(rank), Channel(cast(IO[bytes], frames), io.BytesIO()))
    except (AgentError, OSError) as error:
        with open(message_file, "w") as message:
            message.write(f"skyiac: the job that waited for this node could not start: {error}")
        sys.exit(1)


def _open(state: NodeState, rank: int, channel: Channel) -> None:
    order = cast("DeferredOrder", channel.receive()[0])
    # Each rank's own settings are known in advance, since a pod has its name before it runs.
    settings: Settings = {**order["settings"], **order["by_rank"][rank], "late_seconds": order["patience"]}
    if staging_object := order.get("detour"):
        _sync_from_bucket(state, settings, staging_object)
    else:
        sync.receive(channel, state, settings, order["sync"])
    if order["job"]:
        control.request(state, ops.STAGE({**order["job"], "environment": dict(os.environ)}))
    # The node is configured last, because a worker then joins the head and is given its part at once.
    for node, address in zip(settings["nodes"], _addresses(state, order)):
        node["address"] = address
    control.request(state, ops.CONFIGURE({"settings": settings}))
    if order["job"] and rank == 0:
        control.request(state, ops.SUBMIT({"job": order["job"]["spec"]["id"]}))
    touch(state.deferred_job_opened)


def _sync_from_bucket(state: NodeState, settings: Settings, staged: StagingObject) -> None:
    """Reads uploads that were too large for the deferred job from the staging bucket, which has the same frames."""
    from ..run.storage import rclone_for

    path = os.path.join(state.folder, "uploads.gz")
    login: RunnerOrder = {"exports": {}, "secrets": staged["secrets"], "logins": {}}
    rclone = rclone_for(state, settings, staged["remote"], login)
    rclone.copy("copyto", rclone.address, path, say=print)
    if not os.path.isfile(path):
        raise AgentError(f"{staged['remote']['url']}, which held its uploads, has gone.")
    with open(path, "rb") as file:
        os.unlink(path)
        if files.sha256_of(file) != staged["sha256"]:
            raise AgentError(f"{staged['remote']['url']} no longer holds the uploads that were approved.")
        file.seek(0)
        channel = Channel(cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")), io.BytesIO())
        sync.receive(channel, state, settings, channel.receive()[0]["sync"])


def _addresses(state: NodeState, order: DeferredOrder) -> list[str]:
    """Resolves the nodes' names. On a network without names, any client that connects meanwhile gives the addresses."""
    deadline = time.monotonic() + order["patience"]
    found: list[str] = []
    while len(found) < len(order["hosts"]):
        given: list[str] | None = read_json(state.peers_file)
        if given:
            return given
        host = order["hosts"][len(found)]
        with suppress(OSError):
            found.append(str(socket.getaddrinfo(host or os.environ["SKYIAC_ADDRESS"], None)[0][4][0]))
            continue
        if time.monotonic() > deadline:
            raise AgentError(f"{host} did not come up within {order['patience']} s, or the cluster has no DNS.")
        time.sleep(0.3)
    return found
