"""Mounts for nodes on shared hosts: buckets through rclone, and folders that exist on the host."""

from collections.abc import Callable, Sequence
from functools import partial

from skyiac.errors import SkyiacError
from skyiac.storage.model import Mount
from skyiac.targets.api.mounts import MountSupport
from skyiac.targets.hosts.rpc import RpcClient


def mount_support(infra: str, rpc_clients: Sequence[RpcClient], place_named: Callable[[Mount], Mount]) -> MountSupport:
    """Checks each mount on the machines behind `rpc_clients`. `place_named` places a bucket or volume with no store."""
    return MountSupport(infra, partial(_attach, rpc_clients, place_named))


def _attach(rpc_clients: Sequence[RpcClient], place_named: Callable[[Mount], Mount], mount: Mount) -> Mount:
    for rpc in rpc_clients:
        if mount.needs_fuse and (why := rpc.cached_call("why_no_fuse")):
            raise SkyiacError(f"cannot be mounted on {rpc.login}, since {why}. Fix that, or write mode: COPY.")
        if mount.host_path and not rpc.cached_call("is_a_folder", path=mount.host_path):
            raise SkyiacError(f"{rpc.login} has no folder {mount.host_path}. Make it, or name another.")
    if mount.remote:
        return mount
    if mount.read_only:
        mount = mount.with_warning(f"{mount.destination} is a folder here, which can be written all the same.")
    return place_named(mount) if mount.data else mount.with_changes(folder=mount.host_path)
