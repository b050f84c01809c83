"""Gets to a task's nodes the program that they need, and uploads that cannot wait with them."""

from __future__ import annotations

import hashlib
import tempfile
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from skyiac.agent.node.files import send_content
from skyiac.agent.protocol.operations import RCLONE
from skyiac.executor.connection import Connection, on_each
from skyiac.executor.deferred_job import pack_uploads
from skyiac.storage import transfer
from skyiac.storage.model import Remote
from skyiac.storage.transfer import Bucket, Say
from skyiac.uploads.manifest import Manifest

if TYPE_CHECKING:
    from skyiac.agent.protocol.messages import StagingObject


def provide_rclone(connections: Sequence[Connection], say: Say) -> None:
    """Nodes fetch it themselves where they can, which is far quicker than through this machine."""
    channel, fetching = transfer.channel(), threading.Lock()

    def provide(connection: Connection) -> None:
        if not connection.request(RCLONE({"channel": channel}))["wanted"]:
            return
        with fetching:
            package = transfer.package_for_nodes(say)
        with connection.talking(RCLONE.name) as stream:
            stream.begin(RCLONE({"is_sent": True}))
            send_content(stream, str(package))
            stream.finish(RCLONE)

    on_each(provide, connections)


def send_through_staging(manifest: Manifest, remote: Remote, secrets: Mapping[str, str], say: Say) -> StagingObject:
    """Returns what a parcel needs to find the uploads, and to know that they are the same."""
    folder, _, name = remote.path.rpartition("/")
    say(f"uploading to {remote.url}, where the files wait for the nodes")
    with tempfile.NamedTemporaryFile(prefix="skyiac-uploads-") as file:
        pack_uploads(manifest, file)
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        Bucket(remote.model_copy(update={"path": folder}), secrets, say).upload({name: file.name}, {name: None})
    return {"remote": remote.model_dump(), "sha256": sha256, "secrets": {key: secrets[key] for key in remote.keys}}


def remove_staging_object(remote: Remote, say: Say) -> None:
    folder, _, name = remote.path.rpartition("/")
    Bucket(remote.model_copy(update={"path": folder}), {}, say).delete(name)
