"""Which of a task's uploads go to its nodes, and which straight to a bucket."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from skyiac.agent.node.files import FOLDER, Entry
from skyiac.agent.storage.attachments import folder_of
from skyiac.storage.model import Mount
from skyiac.uploads.manifest import Manifest


def within(manifest: Manifest, mount: Mount) -> list[Entry]:
    return [entry for entry in manifest.entries if entry.path.startswith(f"{mount.destination}/")]


def for_bucket(manifest: Manifest, mount: Mount) -> dict[str, Entry]:
    """By their path in it."""
    return {
        entry.path[len(mount.destination) + 1 :]: entry for entry in within(manifest, mount) if entry.kind != FOLDER
    }


def to_nodes(manifest: Manifest, mounts: Sequence[Mount], edited: Collection[str] = ()) -> Manifest:
    """Where a folder or a claim stands in for a bucket, the nodes put its uploads there.

    Of those, only the `edited` ones may replace a file.
    """
    covering = [one for one in mounts if one.destination and (one.mode != "COPY" or one.has_uploads)]
    if not covering:
        return manifest

    def moved(path: str) -> str | None:
        mount = next((one for one in covering if f"{path}/".startswith(f"{one.destination}/")), None)
        if mount is None:
            return path
        is_a_stand_in = mount.has_uploads and not mount.remote
        return folder_of(mount.for_the_agent()) + path[len(mount.destination) :] if is_a_stand_in else None

    return replace(
        manifest,
        entries=[entry._replace(path=path) for entry in manifest.entries if (path := moved(entry.path))],
        uploads=[
            one.model_copy(update={"destination": to}) for one in manifest.uploads if (to := moved(one.destination))
        ],
        replacing=tuple(filter(None, map(moved, edited))),
        sources={to: source for path, source in manifest.sources.items() if (to := moved(path))},
    )
