"""Gets a cluster ready, and gives it a job."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from skyiac.agent.node.files import Entry, send_content
from skyiac.agent.protocol.wire import REVISION, Channel, Message
from skyiac.agent.workdir.uploaded import is_git_metadata
from skyiac.errors import SkyiacError
from skyiac.executor.connection import Connection, on_each
from skyiac.state.approval import JobSpec
from skyiac.targets.api.nodes import Node
from skyiac.uploads.manifest import Manifest


@dataclass(frozen=True)
class SyncReport:
    """For the node that needed the most."""

    files: int
    bytes: int
    deleted: int
    notes: Sequence[str]
    """Of all nodes."""


def settings_for(node: Node, nodes: Sequence[Node], shared: Message) -> Message:
    listed = [{"id": one.id, "address": one.address, "cpus": one.cpus, "gpus": one.gpus} for one in nodes]
    return {**shared, "nodes": listed, **own_settings(node)}


def own_settings(node: Node) -> Message:
    site = node.site
    return {
        "rank": node.rank,
        "profile": site.profile,
        "mount_root": site.mount_root,
        "halt_commands": site.halt_commands,
        "installer": site.installer,
        "programs": site.programs,
    }


def renew_daemons(connections: Sequence[Connection]) -> None:
    """One of an earlier release would run jobs, and delete its node, by that release's rules."""
    if not (old := [connection for connection in connections if connection.revision < REVISION]):
        return
    if needy := connections[0].call("queue", known=sys.maxsize, secrets=True)["needing_secrets"]:
        raise SkyiacError(
            f"The agent on {old[0].node.name} is of an earlier release and must be restarted, but it holds the secrets "
            f"of job {needy[0]} in its memory. Wait for that job, or cancel it. `skyiac ssh` works meanwhile."
        )
    for connection in old:
        connection.call("renew")
        connection.revision = REVISION


def configure(connections: Sequence[Connection], settings: Message) -> None:
    """The head goes first: it makes up the key, and picks the port, that the workers need."""
    renew_daemons(connections)
    nodes, shared = [connection.node for connection in connections], dict(settings)

    def tell(connection: Connection) -> Message:
        return connection.call("configure", settings=settings_for(connection.node, nodes, shared))

    shared |= tell(connections[0])
    on_each(tell, connections[1:])


@dataclass(frozen=True)
class SyncScope:
    """How far a sync may go. By default the nodes end up with just what the manifest says."""

    prune: Sequence[str] | None = None
    """The folders whose older uploads are deleted. None is all."""
    spare: Sequence[str] = ()
    restore: bool = True
    """Undo what jobs have done to uploaded files."""


def sync_request(manifest: Manifest, scope: SyncScope) -> Message:
    roots = [upload.destination for upload in manifest.uploads]
    return {"entries": manifest.entries, "roots": roots, "replacing": manifest.replacing, **vars(scope)}


def send_file(channel: Channel, manifest: Manifest, entry: Entry) -> None:
    try:
        send_content(channel, manifest.sources[entry.path])
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        message = f"{error.filename} can no longer be read: {error.strerror}. Run the command again."
        raise SkyiacError(message) from error


def compare(connections: Sequence[Connection], request: Message) -> list[Message]:
    return on_each(lambda connection: connection.call("compare", **request), connections)


def notes_of(connections: Sequence[Connection], answers: Sequence[Message]) -> list[str]:
    where = [f"on {one.node.name}, " * (len(connections) > 1) for one in connections]
    return [start + note for start, answer in zip(where, answers, strict=True) for note in answer["notes"]]


def sync(connections: Sequence[Connection], manifest: Manifest, request: Message) -> SyncReport:
    def sync_node(connection: Connection) -> Message:
        with connection.talking() as channel:
            wanted = [manifest.entries[index] for index in channel.call("sync", **request)["wanted"]]
            for entry in wanted:
                send_file(channel, manifest, entry)
            channel.flush()
            own = [entry for entry in wanted if not is_git_metadata(entry.path)]
            return {**channel.receive()[0], "files": len(own), "bytes": sum(entry.size for entry in own)}

    answers = on_each(sync_node, connections)
    most = max(answers, key=lambda answer: (answer["files"], answer["deleted"]))
    return SyncReport(most["files"], most["bytes"], most["deleted"], notes_of(connections, answers))


def job_order(job_id: int, spec: JobSpec, variables: Mapping[str, str], secrets: Mapping[str, str]) -> Message:
    if spec.conda:
        variables = {**variables, "SKYIAC_CONDA": "1"}
    return {"spec": {**spec.model_dump(), "id": job_id, "variables": variables}, "secrets": secrets}


def submit(connections: Sequence[Connection], job: Message) -> None:
    """Each node gets the scripts and secrets from the client, so neither crosses the cluster's network."""
    on_each(lambda connection: connection.call("stage", **job), connections)
    connections[0].call("submit", job=job["spec"]["id"])
