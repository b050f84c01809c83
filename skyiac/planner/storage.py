"""Adds a placed task's buckets and volumes to its stack's, and checks its uploads against them."""

from skyiac.agent.node.files import LINK
from skyiac.errors import SkyiacError
from skyiac.names import counted, printable
from skyiac.planning.storage import StoragePlanner
from skyiac.spec import mounts
from skyiac.spec.load import LoadedTask
from skyiac.spec.tree import Findings
from skyiac.storage import stores
from skyiac.storage.model import Mount, Remote
from skyiac.storage.requests import endpoints_of, settings_of
from skyiac.targets.api.placement import PinnedPlacement
from skyiac.targets.registry import TARGETS
from skyiac.targets.storage_drivers import Purpose
from skyiac.uploads.manifest import Manifest
from skyiac.uploads.routes import within


def declare_storage(
    task: LoadedTask,
    pin: PinnedPlacement,
    manifest: Manifest,
    storage_planner: StoragePlanner,
    owner: str,
    findings: Findings,
    *,
    offline: bool,
) -> None:
    for mount in pin.mounts:
        where, inside = _written_at(task, mount), within(manifest, mount) if mount.destination else []
        if inside and mount.mode != "COPY" and not mount.has_uploads:
            message = f"would hide {printable(inside[0].path)}, which is uploaded. Move it, or add that to .skyignore."
            findings.errors.append(task.source.says(message, *where))
        if mount.has_uploads and mount.remote and (links := sum(entry.kind == LINK for entry in inside)):
            message = f"leaves out {counted(links, 'link')}, which a bucket cannot hold."
            findings.warnings.append(task.source.says(message, *where))
        try:
            if mount.data:
                storage_planner.add(mount.data, Purpose(owner, task, pin.placement, mount.remote, offline))
        except SkyiacError as error:
            findings.errors.append(task.source.says(str(error), *where))


def _written_at(task: LoadedTask, mount: Mount) -> tuple[str, ...]:
    entries = ((field, key) for field in ("file_mounts", "volumes") for key in getattr(task.spec, field))
    elsewhere = ("resources", "volumes") if mount.destination else ("artifacts",)
    return next((one for one in entries if mounts.destination(one[1]) == mount.destination), elsewhere)


def staging_object_for(task: LoadedTask, pin: PinnedPlacement, owner: str, findings: Findings) -> Remote | None:
    url = settings_of(task).bucket
    if not (url and TARGETS[pin.placement.infra].deferred_jobs):
        return None
    try:
        remote = stores.remote_at(url, endpoints_of(task))
        if remote.kind not in ("s3", "gcs"):
            raise ValueError("is no bucket that can be written. Name one on S3 or GCS, or in a store like them.")
    except ValueError as error:
        findings.errors.append(task.source.says(str(error), "config", "storage", "bucket"))
        return None
    keys = stores.keys_among(remote, task.spec.secrets)
    login = {"keys": keys, "login": "secrets" if keys else "identity", "may_be_public": False}
    return remote.below(f"{owner}/{task.name}/uploads.gz").model_copy(update=login)
