"""Shows a node's files at absolute paths such as /data, on a machine where it must not create them.

The files live under the node's `mount_root`. In a private mount namespace that folder becomes `/`, with
everything else of the machine bound into it.
"""

from __future__ import annotations

import fcntl
import os
import subprocess
from contextlib import suppress
from typing import Iterable, Sequence

from ..protocol.wire import AgentError
from .paths import NodeState, lock, read_json, write_json

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _MOVE, _RECURSIVE, _UNBINDABLE, _SLAVE, _SHARED = 0x1000, 0x2000, 0x4000, 0x20000, 0x80000, 0x100000


def _outermost(destinations: Iterable[str]) -> list[str]:
    paths = set(destinations)
    return sorted(path for path in paths if not any(path.startswith(other + "/") for other in paths))


class Locator:
    """Maps an upload's destination to its real path, as seen from outside the mount namespace."""

    def __init__(self, mount_root: str | None, roots: Sequence[str], storage_folders: Sequence[str] = ()) -> None:
        """Paths within `storage_folders` are real already, and so are not mapped."""
        self._mount_root, self._storage_folders = mount_root or "", tuple(f"{folder}/" for folder in storage_folders)
        self._home = os.path.expanduser("~")
        roots = [root for root in roots if not f"{root}/".startswith(self._storage_folders)]
        # The machine's links are resolved, since the namespace shows them unchanged.
        absolute = _outermost(root for root in roots if root.startswith("/")) if mount_root else []
        self._real = {root: os.path.realpath(root) for root in absolute}

    def __call__(self, path: str) -> str:
        if path.startswith("~"):
            return self._home + path[1:]
        if f"{path}/".startswith(self._storage_folders):
            return path
        root = next((root for root in self._real if f"{path}/".startswith(root + "/")), None)
        return self._mount_root + (self._real[root] + path[len(root) :] if root else path)

    def make_way(self) -> None:
        """Removes links on the way to a root under `mount_root`, since they would lead to the machine's own files."""
        for real in self._real.values():
            for depth in reversed(range(real.count("/"))):
                prefix = self._mount_root + real.rsplit("/", depth)[0]
                if os.path.islink(prefix):
                    os.unlink(prefix)


def enter(mount_root: str, destinations: Sequence[str], bound: Sequence[tuple[str, str]] = ()) -> None:
    """Moves this process, which must have one thread, into the namespace. `bound` has pairs to bind-mount."""
    descriptor = lock(mount_root + ".lock", fcntl.LOCK_EX)
    try:
        _unshare()
        _mount("none", "/", _RECURSIVE | _SHARED)  # this lifts Apptainer's ban on binding its root
        _mount("none", "/", _RECURSIVE | _SLAVE)
        _mount(mount_root, mount_root, _BIND)
        # Otherwise the root would appear inside itself, and deleting the node's folder would reach the machine's files.
        _mount("none", mount_root, _UNBINDABLE)
        _populate(mount_root, destinations)
        for source, target in bound:
            os.makedirs(target, exist_ok=True)
            _mount(source, target, _BIND | _RECURSIVE)
        os.chdir(mount_root)
        _mount(".", "/", _MOVE)
        os.chroot(".")
        os.chdir("/")
    except OSError as error:
        raise AgentError(f"could not make a mount namespace ({error})") from error
    finally:
        os.close(descriptor)


def cover(path: str, source: str, *, is_private: bool) -> None:
    """Mounts `source` over the file `path`. `is_private` says that this process has its own namespace already."""
    try:
        if not is_private:
            _unshare()
            _mount("none", "/", _RECURSIVE | _SLAVE)
        _mount(source, path, _BIND)
    except OSError as error:
        raise AgentError(f"could not make a mount namespace ({error})") from error


def _populate(mount_root: str, destinations: Sequence[str]) -> None:
    outermost = set(_outermost(map(os.path.realpath, _outermost(destinations))))
    ancestors = {path.rsplit("/", up)[0] for path in outermost for up in range(1, path.count("/") + 1)}
    shown = set()
    for folder in sorted(ancestors):
        os.makedirs(mount_root + folder, exist_ok=True)
        for name in os.listdir(folder + "/") if os.path.isdir(folder + "/") else ():
            path = f"{folder}/{name}"
            if path not in ancestors and path not in outermost:
                shown.add(path)
    _drop_placeholders(mount_root, shown, ancestors | outermost)
    for path in shown:
        # An entry of the machine that vanishes, or is closed to this user, is of no use to the job anyway.
        with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
            _show(path, mount_root + path)


def _drop_placeholders(mount_root: str, wanted: set[str], own: set[str]) -> None:
    """Removes the empty mount points of entries that the machine no longer has."""
    listing = mount_root + ".json"
    for path in set(read_json(listing, [])) - wanted - own:
        with suppress(OSError):
            if os.path.islink(mount_root + path) or not os.path.getsize(mount_root + path):
                os.unlink(mount_root + path)
        with suppress(OSError):
            os.rmdir(mount_root + path)
    write_json(listing, sorted(wanted))


def _show(source: str, target: str) -> None:
    if os.path.islink(source):
        if not os.path.lexists(target):
            os.symlink(os.readlink(source), target)
        return
    if not os.path.lexists(target):
        if os.path.isdir(source):
            os.mkdir(target)
        else:
            os.close(os.open(target, os.O_CREAT, 0o600))
    _mount(source, target, _BIND | _RECURSIVE)


def _unshare() -> None:
    user, group = os.getuid(), os.getgid()
    with suppress(PermissionError):
        _libc("unshare", _NEW_MOUNTS)
        return
    _libc("unshare", _NEW_MOUNTS | _NEW_USERS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)


def _mount(source: str, target: str, flags: int) -> None:
    _libc("mount", os.fsencode(source), os.fsencode(target), None, flags, None)


def _libc(function: str, *arguments: object) -> None:
    import ctypes

    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


MAY_SUDO = "SKYIAC_MAY_SUDO"


def make_writable(state: NodeState, target: str, *, is_folder: bool) -> str:
    """Uses sudo to make a path writable, and returns where to write.

    A file is linked into place, so that a folder such as /etc keeps its owner.
    """
    nearest = target if is_folder else os.path.dirname(target)
    while not os.path.isdir(nearest):
        nearest = os.path.dirname(nearest)
    if os.access(nearest, os.W_OK):
        return target
    if is_folder:
        _as_root("install", "-d", "-o", str(os.getuid()), "-g", str(os.getgid()), "--", target)
        return target
    kept = os.path.join(state.folder, "files") + target
    os.makedirs(os.path.dirname(kept), exist_ok=True)
    _as_root("mkdir", "-p", "--", os.path.dirname(target))
    _as_root("ln", "-sfT", "--", kept, target)
    return kept


def _as_root(*argv: str) -> None:
    done = subprocess.run(["sudo", "-n", *argv], stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise AgentError(f"Could not prepare {argv[-1]} with sudo: {done.stderr.strip()}")


def place_for(state: NodeState, target: str, *, is_folder: bool) -> str:
    return make_writable(state, target, is_folder=is_folder) if os.environ.get(MAY_SUDO) else target


def make_folder(state: NodeState, target: str) -> None:
    os.makedirs(place_for(state, target, is_folder=True), exist_ok=True)


def link(source: str, target: str) -> None:
    """Makes a link at `target`, replacing another link or an empty folder."""
    if os.path.islink(target) and os.readlink(target) == source:
        return
    if os.path.lexists(target):
        remove(target)
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.symlink(source, target)
    except PermissionError:
        if not os.environ.get(MAY_SUDO):
            raise
        _as_root("mkdir", "-p", "--", os.path.dirname(target))
        _as_root("ln", "-sT", "--", source, target)


def remove(target: str) -> None:
    """Removes a link or an empty folder."""
    try:
        (os.unlink if os.path.islink(target) else os.rmdir)(target)
    except PermissionError:
        if not os.environ.get(MAY_SUDO):
            raise
        _as_root("rm", "-d", "--", target)


def share_mounts() -> None:
    """Allows this user's FUSE mounts to be opened to all other users."""
    if os.environ.get(MAY_SUDO):
        _as_root("sh", "-c", 'grep -qsx user_allow_other "$0" || echo user_allow_other >>"$0"', "/etc/fuse.conf")
