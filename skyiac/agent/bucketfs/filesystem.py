"""A bucket as a file system with close-to-open consistency between nodes.

A file is in the bucket when `close` or `fsync` returns, and every `open`, `stat` and listing asks the bucket.
`rclone mount` can do neither: it starts an upload only after `close` has returned, and finds a name by listing its
whole folder, which is bearable only with a cache.
"""

from __future__ import annotations

import errno
import os
import posixpath
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Callable, Iterator

from ..protocol.wire import CHUNK_BYTES
from ..storage import staging
from ..storage.staging import StagedFile
from .client import BucketClient, Version
from .inodes import Inode, Inodes
from .reader import BucketReader

_PARALLEL_COPIES, _RETRY_SECONDS = 16, 2
_LEAST_UPLOAD_SECONDS, _SLOWEST_BYTES_A_SECOND = 60, 1 << 18


class Handle:
    def __init__(self, inode: Inode, flags: int, reader: BucketReader) -> None:
        self.inode, self.reader, self.writes = inode, reader, bool(flags & os.O_ACCMODE)
        self.own_version: Version | None = None
        """This is set if the object was replaced during `open`, while other handles have its older content open."""


class BucketFiles:
    """The file system's operations. They may be called from many threads, and fail with OSError."""

    def __init__(self, client: BucketClient, folder: str, retry_seconds: Callable[[], float]) -> None:
        """`retry_seconds` returns how long a `close` keeps retrying an upload that fails."""
        self._client, self._folder, self._retry_seconds = client, folder, retry_seconds
        self.inodes = Inodes()
        for name, staged in staging.recover(folder):
            self._attach(self.inodes.add(name, is_folder=False), staged)

    # Names

    def lookup(self, parent: Inode, leaf: str) -> Inode:
        """Finds a name in a folder. The caller has a reference to the inode until it calls `forget`."""
        name, inodes = _join(parent, leaf), self.inodes
        with inodes.lock:
            known = inodes.by_name.get(name)
            if known and known.is_ahead:
                return _looked_up(known)
            before = known and known.version
        was_folder = bool(known and known.is_folder)
        folder = known if known and was_folder else Inode(0, name, is_folder=True)
        is_folder = was_folder and self.exists(folder)
        version = None if is_folder else self._client.version(name)
        if not (was_folder or version):
            is_folder = self.exists(folder)
        with inodes.lock:
            current = inodes.by_name.get(name)
            if current and (current.is_ahead or current is not known or current.version != before):
                if current.is_ahead or (current.is_folder, current.version) == (is_folder, version):
                    return _looked_up(current)
            else:
                return self._accept(name, version, folder if is_folder else None)
        return self.lookup(parent, leaf)  # this node changed the name meanwhile, so the answer may be out of date

    def _accept(self, name: str, version: Version | None, folder: Inode | None) -> Inode:
        inode = self.inodes.by_name.get(name)
        if not (version or folder):
            if inode and not inode.is_folder:  # a folder may be a process's working directory, and come back
                self.inodes.detach(name)
            raise _error(errno.ENOENT)
        # New content gets a new inode, so that the kernel never mixes its pages with those of the old content.
        if not inode or inode.is_folder != bool(folder) or (inode.version != version and not inode.writers):
            inode = self.inodes.add(name, is_folder=bool(folder))
        inode.version = version
        if folder:
            inode.known_file, inode.has_marker = folder.known_file, folder.has_marker
        else:
            self._note_known_file(name)
        return _looked_up(inode)

    def forget(self, inode: Inode, lookups: int) -> None:
        with self.inodes.lock:
            inode.lookups -= lookups
            self.inodes.drop_if_unused(inode)

    def content(self, inode: Inode) -> Version:
        with self.inodes.lock:
            if inode.staged:
                status = os.fstat(inode.staged.descriptor)
                return Version(status.st_size, status.st_mtime_ns)
            return inode.version or Version(0, inode.changed_ns)

    def exists(self, folder: Inode) -> bool:
        if not folder.name:
            return folder.name is not None
        return bool(self.inodes.unsent_within(folder.name)) or self._is_in_bucket(folder)

    def _is_in_bucket(self, folder: Inode) -> bool:
        known_file = folder.known_file
        return bool(known_file and self._client.version(known_file)) or self._list_bucket(folder) is not None

    def _list_bucket(self, folder: Inode) -> dict[str, bool] | None:
        name = _name_of(folder)
        entries = self._client.listing(name)
        files = [leaf for leaf, is_folder in (entries or {}).items() if not is_folder]
        # The file is picked at random, so that no order of deletions makes each one list the folder again.
        folder.known_file = posixpath.join(name, random.choice(files)) if files else None
        folder.has_marker = bool(name) and (entries == {} or folder.has_marker)
        return entries

    def _note_known_file(self, file: str) -> None:
        name = file
        while name := posixpath.dirname(name):
            if (folder := self.inodes.by_name.get(name)) and not folder.known_file:
                folder.known_file = file

    def listing(self, folder: Inode) -> dict[str, bool]:
        """Maps each entry to whether it is a folder."""
        name = _name_of(folder)
        unsent = [inode.name for inode in self.inodes.unsent_within(name)]
        entries = self._list_bucket(folder)
        if entries is None and name and not unsent:
            raise _error(errno.ENOENT)
        own = (path[len(name) :].lstrip("/").partition("/") for path in unsent if path)
        return {**(entries or {}), **{leaf: bool(rest) for leaf, _, rest in own}}

    def make_folder(self, parent: Inode, leaf: str) -> Inode:
        with self.inodes.locking(lambda: [_join(parent, leaf)]) as (name,):
            self._client.add_marker(name)
            with self.inodes.lock:
                folder = _looked_up(self.inodes.add(name, is_folder=True))
            folder.has_marker, parent.changed_ns = True, time.time_ns()
            self._unmark(parent)
            return folder

    def _unmark(self, folder: Inode | None) -> None:
        """Removes the marker of a folder that has gained an entry, since other tools would show it as an object."""
        if folder and folder.name and folder.has_marker:
            folder.has_marker = False
            with suppress(OSError):
                self._client.remove_marker(folder.name)

    def _keep(self, folder: Inode) -> None:
        """Adds a marker to a folder that has lost its last entry, so that the folder does not vanish."""
        folder.changed_ns = time.time_ns()
        if folder.name and not self._is_in_bucket(folder):
            self._client.add_marker(folder.name)
            folder.has_marker = True

    def remove_folder(self, parent: Inode, leaf: str) -> None:
        with self.inodes.locking(lambda: [_join(parent, leaf)]) as (name,):
            self._require_empty(name)
            self._client.remove_marker(name)
            self.inodes.detach(name)
            self._keep(parent)

    def _require_empty(self, name: str) -> None:
        if self.inodes.unsent_within(name) or self._client.listing(name):
            raise _error(errno.ENOTEMPTY)

    def remove_file(self, parent: Inode, leaf: str) -> None:
        with self.inodes.locking(lambda: [_join(parent, leaf)]) as (name,):
            self._spare_if_open(name)
            self._client.delete(name)
            self.inodes.detach(name)
            self._keep(parent)

    def _spare_if_open(self, name: str) -> None:
        """Downloads an open file that is about to be deleted or replaced, so that its handles keep working."""
        inode = self.inodes.by_name.get(name)
        if inode and inode.handles and not inode.staged and self._client.version(name) == inode.version:
            with self._in_use(inode), suppress(FileNotFoundError):
                self._stage(inode)

    def rename(self, parent: Inode, leaf: str, new_parent: Inode, new_leaf: str) -> None:
        """Renames by copying everything before deleting anything, so a failure leaves one of the two names complete."""
        with self.inodes.locking(lambda: [_join(parent, leaf), _join(new_parent, new_leaf)]) as (old, new):
            if not (top := self.inodes.by_name.get(old)):
                raise _error(errno.ENOENT)
            for inode in self.inodes.unsent_within(old):
                if not inode.writers or inode is top:
                    with self._in_use(inode):
                        self._upload(inode, self._retry_seconds())
            if top.is_folder:
                self._require_empty(new)
                if (entries := self._client.listing(old, recursive=True)) is None and not self.exists(top):
                    raise _error(errno.ENOENT)
                files = [f"/{path}" for path, is_folder in (entries or {}).items() if not is_folder]
                folders = ["", *(f"/{path}" for path, is_folder in (entries or {}).items() if is_folder)]
            else:
                self._spare_if_open(new)
                files, folders = [""], []
            empty = set(folders) - {path.rpartition("/")[0] for path in (*files, *folders) if path}
            replaced = self.inodes.by_name.get(new)
            _for_each(files, lambda path: self._client.copy(old + path, new + path))
            _for_each([*empty], lambda path: self._client.add_marker(new + path))
            if "" not in empty:
                self._unmark(replaced)
            for inode in self.inodes.move(top, new):
                inode.has_marker = str(inode.name)[len(new) :] in empty
                if inode.handles and inode.version:  # a copy can have another date
                    inode.version = self._client.version(str(inode.name)) or inode.version
            _for_each(files, lambda path: self._client.delete(old + path))
            _for_each(folders, lambda path: self._client.remove_marker(old + path))
            new_parent.changed_ns = time.time_ns()
            if new_parent is not parent:
                self._unmark(new_parent)
                self._keep(parent)

    # Contents

    def create(self, parent: Inode, leaf: str, flags: int) -> Handle:
        """Creates and opens a file, which also counts as a lookup."""
        with self.inodes.locking(lambda: [_join(parent, leaf)]) as (name,):
            staged = StagedFile.new(self._folder)
            staged.mark_unsent(name)
            with self.inodes.lock:
                inode = _looked_up(self.inodes.add(name, is_folder=False))
                self._attach(inode, staged)
                parent.changed_ns = time.time_ns()
                return self._new_handle(inode, flags | os.O_WRONLY if not flags & os.O_ACCMODE else flags)

    def open(self, inode: Inode, flags: int) -> Handle:
        with self.inodes.lock:
            if inode.name is None and not inode.staged:
                raise _error(errno.ESTALE)  # the kernel then looks the name up again
            handle = self._new_handle(inode, flags)
        try:
            if flags & os.O_TRUNC:
                self.truncate(inode, 0)
            elif not (handle.writes or inode.staged) and inode.version and inode.version.size:
                self._begin_reading(handle, inode.version)
        except OSError:
            self.release(handle)
            raise
        return handle

    def _begin_reading(self, handle: Handle, expected: Version) -> None:
        inode, name = handle.inode, _name_of(handle.inode)
        found = handle.reader.begin(name)
        if found == expected.to_the_second and (inode.handles == 1 or handle.reader.is_current(name, expected)):
            return
        with self.inodes.lock:
            if inode.handles == 1:
                inode.version = found
            else:
                handle.own_version = found

    def _new_handle(self, inode: Inode, flags: int) -> Handle:
        handle = Handle(inode, flags, BucketReader(self._client))
        inode.handles += 1
        inode.writers += handle.writes
        return handle

    def read(self, handle: Handle, offset: int, size: int) -> bytes:
        inode = handle.inode
        if inode.staged and not handle.own_version:
            return os.pread(inode.staged.descriptor, size, offset)
        return handle.reader.read(inode.name, handle.own_version or self.content(inode), offset, size)

    def write(self, handle: Handle, offset: int | None, data: memoryview) -> int:
        """Writes at `offset`, or appends if that is None."""
        with self._changing(handle.inode):
            descriptor = self._modify(handle.inode).descriptor
            return os.pwrite(descriptor, data, os.fstat(descriptor).st_size if offset is None else offset)

    def truncate(self, inode: Inode, size: int) -> None:
        with self._changing(inode):
            os.ftruncate(self._modify(inode, keeps_content=bool(size)).descriptor, size)
            if not inode.writers:
                self._upload(inode, self._retry_seconds())

    def set_modified(self, inode: Inode, modified_ns: int) -> None:
        if inode.is_folder:
            inode.changed_ns = modified_ns
            return
        with self._changing(inode):
            if inode.staged:
                os.utime(inode.staged.descriptor, ns=(modified_ns, modified_ns))
            if inode.name is not None and inode.version and not inode.is_unsent:
                self._client.set_modified(inode.name, modified_ns)
                inode.version = Version(inode.version.size, modified_ns)

    def flush(self, inode: Inode) -> None:
        """Returns once the bucket has what was written."""
        if inode.is_unsent:
            with self._changing(inode):
                self._upload(inode, self._retry_seconds())

    def release(self, handle: Handle) -> None:
        """The kernel sends this after the last `close` has returned. Only a memory map can have written since."""
        inode = handle.inode
        try:
            if handle.writes and inode.writers == 1 and inode.staged and not inode.staged.has_failed:
                self.flush(inode)
        finally:
            handle.reader.close()
            with self.inodes.lock:
                inode.handles -= 1
                inode.writers -= handle.writes
                self.inodes.drop_if_unused(inode)

    def upload_closed_files(self) -> None:
        """Tries once more for each file whose upload failed, or that an earlier mount left."""
        for inode in self.inodes.unsent_within(""):
            with suppress(OSError), self._changing(inode):
                if not inode.writers:
                    self._upload(inode, 0)

    @contextmanager
    def _changing(self, inode: Inode) -> Iterator[None]:
        with self._in_use(inode), self.inodes.locking(lambda: [inode.name or f"/{inode.number}"]):
            yield

    @contextmanager
    def _in_use(self, inode: Inode) -> Iterator[None]:
        """Keeps the inode's staged copy for the block, as an open handle does."""
        with self.inodes.lock:
            inode.handles += 1
        try:
            yield
        finally:
            with self.inodes.lock:
                inode.handles -= 1
                self.inodes.drop_if_unused(inode)

    def _modify(self, inode: Inode, *, keeps_content: bool = True) -> StagedFile:
        staged = self._stage(inode, keeps_content=keeps_content)
        if inode.name is not None:
            staged.mark_unsent(inode.name)
        return staged

    def _stage(self, inode: Inode, *, keeps_content: bool = True) -> StagedFile:
        if inode.staged:
            return inode.staged
        name, staged = _name_of(inode), StagedFile.new(self._folder)
        try:
            if keeps_content:
                self._download(name, staged)
                if inode.version:
                    os.utime(staged.descriptor, ns=(inode.version.modified_ns, inode.version.modified_ns))
        except OSError:
            staged.discard()
            raise
        self._attach(inode, staged)
        return staged

    def _download(self, name: str, staged: StagedFile) -> None:
        download = self._client.download(name)
        try:
            with open(staged.path, "wb") as file:
                while data := download.read(CHUNK_BYTES):
                    file.write(data)
        finally:
            download.close()

    def _attach(self, inode: Inode, staged: StagedFile) -> None:
        with self.inodes.lock:
            inode.staged = staged
            self.inodes.staged.add(inode)

    def _upload(self, inode: Inode, retry_seconds: float) -> None:
        """Uploads a staged file, whose name the caller has locked.

        After a failure it stays staged, marked as failed.
        """
        if not (inode.staged and inode.name and inode.is_unsent):
            return
        content, deadline = self.content(inode), time.monotonic() + retry_seconds
        seconds = retry_seconds + _LEAST_UPLOAD_SECONDS + content.size / _SLOWEST_BYTES_A_SECOND
        while True:
            try:
                self._client.upload(inode.staged.path, inode.name, seconds)
                break
            except OSError as error:
                print(error.strerror, file=sys.stderr, flush=True)
                if error.errno != errno.EIO or time.monotonic() >= deadline:
                    inode.staged.mark_unsent(inode.name, has_failed=True)
                    raise _error(errno.EACCES if error.errno == errno.EACCES else errno.EIO) from None
                time.sleep(_RETRY_SECONDS)
        self._unmark(self.inodes.by_name.get(posixpath.dirname(inode.name)))
        with self.inodes.lock:
            inode.version = content
            inode.staged.mark_sent()
            self._note_known_file(inode.name)


def _looked_up(inode: Inode) -> Inode:
    inode.lookups += 1
    return inode


def _name_of(inode: Inode) -> str:
    if inode.name is None:
        raise _error(errno.ESTALE)
    return inode.name


def _join(parent: Inode, leaf: str) -> str:
    return posixpath.join(_name_of(parent), leaf)


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def _for_each(paths: list[str], action: Callable[[str], None]) -> None:
    with ThreadPoolExecutor(_PARALLEL_COPIES) as pool:
        list(pool.map(action, paths))
