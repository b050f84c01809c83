"""How a task gets its storage on borrowed machines: real buckets through rclone, and folders that are there."""

from collections.abc import Callable, Sequence
from functools import partial

from skyiac.errors import SkyiacError
from skyiac.storage.model import Mount
from skyiac.targets.api.mounts import MountSupport
from skyiac.targets.hosts.rpc import RpcClient


def site_for(infra: str, rpc_clients: Sequence[RpcClient], keep: Callable[[Mount], Mount]) -> MountSupport:
    """`rpc_clients` are asked what their machines have. `keep` takes a bucket or a volume that names no store."""
    return MountSupport(infra, partial(_attach, rpc_clients, keep))


def _attach(rpc_clients: Sequence[RpcClient], keep: Callable[[Mount], Mount], mount: Mount) -> Mount:
    for rpc in rpc_clients:
        if mount.takes_fuse and (why := rpc.remembered("why_no_fuse")):
            raise SkyiacError(f"cannot be mounted on {rpc.login}, since {why}. Mend that, or write mode: COPY.")
        if mount.host_path and not rpc.remembered("is_a_folder", path=mount.host_path):
            raise SkyiacError(f"{rpc.login} has no folder {mount.host_path}. Make it, or name another.")
    if mount.remote:
        return mount
    if mount.read_only:
        mount = mount.warning(f"{mount.destination} is a folder here, which can be written all the same.")
    return keep(mount) if mount.data else mount.but(folder=mount.host_path)
