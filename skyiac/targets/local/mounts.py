"""Mounts for local nodes: buckets through FUSE, and folders on this machine."""

import os
from functools import partial

from skyiac.errors import SkyiacError
from skyiac.storage import stores
from skyiac.storage.model import Mount, Remote
from skyiac.targets.api.mounts import MountSupport
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.hosts.on_node.data_folder import is_owned_by_another
from skyiac.targets.hosts.on_node.environment import system_path
from skyiac.targets.hosts.on_node.probes import why_no_fuse
from skyiac.targets.local import storage
from skyiac.targets.registry import TARGETS


def mount_support(query: PlacementQuery) -> MountSupport:
    return MountSupport(
        "local",
        partial(_attach, query),
        can_reach=partial(_can_reach, query),
        has_identity=lambda _: True,
        is_the_user=True,
        takes_typed_volumes=True,
    )


def _can_reach(query: PlacementQuery, remote: Remote) -> bool:
    if cloud := stores.cloud_of(remote):
        return TARGETS[cloud].is_configured(query)
    return bool(stores.keys_among(remote, query.task.spec.secrets))


def _attach(query: PlacementQuery, mount: Mount) -> Mount:
    if mount.needs_fuse and (why := why_no_fuse(system_path())):
        raise SkyiacError(f"cannot be mounted here, since {why}. Fix that, or write mode: COPY.")
    if mount.remote:
        return mount
    if mount.read_only:
        mount = mount.with_warning(f"{mount.destination} is a folder here, which can be written all the same.")
    if mount.data is None:
        if not os.path.isdir(mount.host_path or ""):
            raise SkyiacError(f"this machine has no folder {mount.host_path}. Make it, or name another.")
        return mount.with_changes(folder=mount.host_path)
    folder = storage.folder_for(mount.data)
    is_own = not is_owned_by_another(str(folder), query.owner)
    return mount.with_data(is_own=is_own, gigabytes=None, must_exist=False, place=None).with_changes(
        folder=str(folder), note=f"a folder on this machine stands in for the {mount.data.kind}"
    )
