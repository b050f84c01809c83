"""Answers the kernel's FUSE requests from a `BucketFiles`. The layouts are those of protocol 7.31 in linux/fuse.h.

The agent has only the standard library, and a node need not have libfuse, so this reads /dev/fuse itself.
"""

from __future__ import annotations

import errno
import itertools
import os
import signal
import stat
import struct
import threading
import time
import traceback
from contextlib import suppress
from typing import Callable, NamedTuple

from .client import SECOND
from .filesystem import BucketFiles, Handle
from .inodes import Inode

_REQUEST, _REPLY = struct.Struct("=IIQQIII4x"), struct.Struct("=IiQ")
_FORGET, _OPEN, _CREATE, _INTERRUPT, _BATCH_FORGET = 2, 14, 35, 36, 42
_ATOMIC_O_TRUNC, _BIG_WRITES, _PARALLEL_DIROPS, _MAX_PAGES = 1 << 3, 1 << 5, 1 << 18, 1 << 22
_SETS_SIZE, _SETS_MTIME, _SETS_MTIME_TO_NOW = 1 << 3, 1 << 5, 1 << 8
_FROM_PAGE_CACHE, _BYPASS_PAGE_CACHE, _UNKNOWN_INODE = 1, 1, 0xFFFFFFFF
_LARGEST_WRITE, _BLOCK, _PAGE = 1 << 20, 128 << 10, 4096
_MOST_IDLE_THREADS = 8
_EXIT_STATUS = 49  # in /proc/PID/stat, counted from the field after the command's name
# The kernel may walk through a folder for this long without asking. It always asks to stat, list or create one.
_FOLDER_SECONDS = 5


class _Request(NamedTuple):
    inode: Inode
    pid: int
    body: memoryview

    def fields(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from("=" + layout, self.body)

    def names(self, start: int = 0) -> list[str]:
        try:
            return bytes(self.body[start:]).decode().split("\0")
        except UnicodeDecodeError:
            raise OSError(errno.EILSEQ, "an object's name must be UTF-8") from None


class FuseServer:
    def __init__(self, device: int, source: str, files: BucketFiles) -> None:
        """`device` is the open /dev/fuse, and `source` the mount's name in mountinfo."""
        self._device, self._source, self._files = device, source, files
        self._numbers = itertools.count(1)
        self._handles: dict[int, tuple[Handle, int]] = {}
        self._listings: dict[int, list[tuple[bytes, bool]]] = {}
        self._waiting: dict[int, int] = {}
        self._idle, self._lock, self._unmounted = 0, threading.Lock(), threading.Event()
        self._operations: dict[int, Callable[[_Request], bytes | None]] = {
            1: lambda request: self._entry(files.lookup(request.inode, request.names()[0])),
            _FORGET: lambda request: files.forget(request.inode, request.fields("Q")[0]),
            3: self._getattr,
            4: self._setattr,
            8: self._mknod,
            9: lambda request: self._entry(files.make_folder(request.inode, request.names(8)[0])),
            10: lambda request: files.remove_file(request.inode, request.names()[0]),
            11: lambda request: files.remove_folder(request.inode, request.names()[0]),
            12: self._rename,
            _OPEN: lambda request: self._opened(files.open(request.inode, request.fields("I")[0]), request.pid),
            15: lambda request: files.read(self._handle(request), *request.fields("8xQI")),
            16: self._write,
            17: self._statfs,
            18: lambda request: self._release(request.fields("Q")[0]),
            20: lambda request: files.flush(request.inode),  # fsync
            25: self._flush,
            26: self._init,
            27: lambda request: struct.pack("=Q8x", next(self._numbers)),  # opendir
            28: self._readdir,
            29: self._releasedir,
            34: lambda request: self._require(request.inode),  # access
            _CREATE: self._create,
            _BATCH_FORGET: self._batch_forget,
        }

    def serve(self) -> None:
        """Returns when the file system has been unmounted."""
        self._add_thread()
        while not self._unmounted.wait(1):
            # The request's work goes on, so a file that was being closed is still uploaded.
            for unique, pid in self._waiting.copy().items():
                if _is_killed(pid):
                    self._reply(unique, errno.EINTR)

    def _add_thread(self) -> None:
        with self._lock:
            self._idle += 1
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        """Reads and answers requests. One thread is always free to read, however many are waiting for the bucket."""
        buffer = memoryview(bytearray(_LARGEST_WRITE + _PAGE))
        while True:
            try:
                size = os.readv(self._device, [buffer])
            except FileNotFoundError:  # the request was withdrawn
                continue
            except OSError:
                self._unmounted.set()
                return
            with self._lock:
                self._idle -= 1
                is_last = not self._idle
            if is_last:
                self._add_thread()
            self._answer(buffer[:size])
            with self._lock:
                if self._idle >= _MOST_IDLE_THREADS:
                    return
                self._idle += 1

    def _answer(self, message: memoryview) -> None:
        _, operation, unique, number, _, _, pid = _REQUEST.unpack_from(message)
        if operation == _INTERRUPT:
            return
        code, body = 0, b""
        self._waiting[unique] = pid
        try:
            if operation in self._operations:
                inode = self._files.inodes.by_number[number or 1]
                body = self._operations[operation](_Request(inode, pid, message[_REQUEST.size :])) or b""
            else:
                code = errno.ENOSYS
        except OSError as error:
            code = error.errno or errno.EIO
        except Exception:  # the caller would otherwise wait for ever
            traceback.print_exc()
            code = errno.EIO
        del self._waiting[unique]
        if operation in (_FORGET, _BATCH_FORGET):
            return
        if not self._reply(unique, code, body) and body and operation in (_OPEN, _CREATE):
            with suppress(OSError):  # the kernel never got this handle, so it will not release it
                self._release(struct.unpack("=Q8x", body[-16:])[0])

    def _reply(self, unique: int, code: int, body: bytes = b"") -> bool:
        """Sends a reply, and returns False if the request has been answered already."""
        try:
            os.writev(self._device, [_REPLY.pack(_REPLY.size + len(body), -code, unique), body])
        except OSError:
            return False
        return True

    def _init(self, request: _Request) -> bytes:
        readahead, offered = request.fields("8xII")
        # Without FUSE_ASYNC_READ a file's reads arrive in order, so that one download serves them all.
        flags = offered & (_ATOMIC_O_TRUNC | _BIG_WRITES | _PARALLEL_DIROPS | _MAX_PAGES)
        return struct.pack("=4I2H2IH34x", 7, 31, readahead, flags, 256, 192, _LARGEST_WRITE, 1, _LARGEST_WRITE // _PAGE)

    def _statfs(self, request: _Request) -> bytes:
        blocks, files = (1 << 50) // _PAGE, 10**9
        return struct.pack("=5Q3I28x", blocks, blocks, blocks, files, files, _PAGE, 255, _PAGE)

    def _attributes(self, inode: Inode) -> bytes:
        size, modified_ns = self._files.content(inode)
        seconds, fraction = divmod(modified_ns, SECOND)
        mode = 0o755 | (stat.S_IFDIR if inode.is_folder else stat.S_IFREG)
        dates, owner = (*[seconds] * 3, *[fraction] * 3), (os.getuid(), os.getgid())
        return struct.pack("=3Q3q7I4xI4x", inode.number, size, -(-size // 512), *dates, mode, 1, *owner, _BLOCK)

    def _entry(self, inode: Inode) -> bytes:
        return struct.pack("=Q8xQ16x", inode.number, _FOLDER_SECONDS if inode.is_folder else 0) + self._attributes(
            inode
        )

    def _require(self, inode: Inode) -> None:
        """Raises ESTALE if a folder has gone, so that the kernel looks it up again. A file was looked up just now."""
        if inode.is_folder and not self._files.exists(inode):
            raise OSError(errno.ESTALE, "the folder has gone")

    def _getattr(self, request: _Request) -> bytes:
        self._require(request.inode)
        return bytes(16) + self._attributes(request.inode)

    def _setattr(self, request: _Request) -> bytes:
        """Owners and modes are accepted and dropped, so that `cp -p` and `tar` succeed."""
        sets, size, seconds, fraction = request.fields("I12xQ16xq12xI")
        if sets & _SETS_SIZE:
            self._files.truncate(request.inode, size)
        elif sets & _SETS_MTIME:
            modified_ns = time.time_ns() if sets & _SETS_MTIME_TO_NOW else seconds * SECOND + fraction
            self._files.set_modified(request.inode, modified_ns)
        return bytes(16) + self._attributes(request.inode)

    def _batch_forget(self, request: _Request) -> None:
        for number, lookups in struct.iter_unpack("=QQ", request.body[8:]):
            self._files.forget(self._files.inodes.by_number[number], lookups)

    def _rename(self, request: _Request) -> None:
        old, new = request.names(8)[:2]
        self._files.rename(request.inode, old, self._files.inodes.by_number[request.fields("Q")[0]], new)

    def _readdir(self, request: _Request) -> bytes:
        number, offset, room = request.fields("QQI")
        if not offset or number not in self._listings:
            found = ((leaf.encode(), is_folder) for leaf, is_folder in self._files.listing(request.inode).items())
            usable = (entry for entry in found if entry[0] not in (b".", b"..") and b"/" not in entry[0])
            self._listings[number] = [(b".", True), (b"..", True), *sorted(usable)]
        entries, packed = self._listings[number], bytearray()
        for index in range(offset, len(entries)):
            leaf, is_folder = entries[index]
            kind = (stat.S_IFDIR if is_folder else stat.S_IFREG) >> 12
            entry = struct.pack("=QQII", _UNKNOWN_INODE, index + 1, len(leaf), kind) + leaf + bytes(-len(leaf) % 8)
            if len(packed) + len(entry) > room:
                break
            packed += entry
        return bytes(packed)

    def _releasedir(self, request: _Request) -> None:
        self._listings.pop(request.fields("Q")[0], None)

    def _create(self, request: _Request) -> bytes:
        handle = self._files.create(request.inode, request.names(16)[0], request.fields("I")[0])
        return self._entry(handle.inode) + self._opened(handle, request.pid)

    def _mknod(self, request: _Request) -> bytes:
        if not stat.S_ISREG(request.fields("I")[0]):
            raise OSError(errno.EPERM, "a bucket holds only files and folders")
        handle = self._files.create(request.inode, request.names(16)[0], os.O_WRONLY)
        self._files.release(handle)
        return self._entry(handle.inode)

    def _opened(self, handle: Handle, pid: int) -> bytes:
        number = next(self._numbers)
        self._handles[number] = handle, pid
        return struct.pack("=QI4x", number, _BYPASS_PAGE_CACHE if handle.own_version else 0)

    def _handle(self, request: _Request) -> Handle:
        return self._handles[request.fields("Q")[0]][0]

    def _write(self, request: _Request) -> bytes:
        offset, size, origin, flags = request.fields("8xQII8xI")
        appends = flags & os.O_APPEND and not origin & _FROM_PAGE_CACHE
        written = self._files.write(self._handle(request), None if appends else offset, request.body[40 : 40 + size])
        return struct.pack("=I4x", written)

    def _flush(self, request: _Request) -> None:
        """The kernel sends this for each `close`, also of a duplicate, such as every child process inherits.

        While the process that opened the file still has it, its own `close` is yet to come, and nothing is uploaded.
        """
        handle, unpacker = self._handles[request.fields("Q")[0]]
        inode = handle.inode
        if not (handle.writes and inode.is_unsent):
            return
        if inode.writers > 1 or not _has_open_for_writing(unpacker, self._source, inode.number):
            self._files.flush(inode)

    def _release(self, number: int) -> None:
        self._files.release(self._handles.pop(number)[0])


def _has_open_for_writing(pid: int, source: str, inode: int) -> bool:
    """True if the process has the inode open for writing. `source` is the mount's name in mountinfo.

    It returns False where the kernel does not tell, as before Linux 5.14.
    """
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fdinfo"):
            fields = _proc_fields(f"/proc/{pid}/fdinfo/{descriptor}")
            if fields.get("ino") == str(inode) and int(fields["flags"], 8) & os.O_ACCMODE:
                with open(f"/proc/{pid}/mountinfo", errors="replace") as mounts:
                    if any(line.startswith(f"{fields['mnt_id']} ") and f" {source} " in line for line in mounts):
                        return True
    return False


def _is_killed(pid: int) -> bool:
    """True if a signal is killing the process, which cannot exit while one of its requests is unanswered."""
    if int(_proc_fields(f"/proc/{pid}/status").get("SigPnd", "0"), 16) & 1 << (signal.SIGKILL - 1):
        return True
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
        return os.WIFSIGNALED(int(file.read().rpartition(b")")[2].split()[_EXIT_STATUS]))
    return False


def _proc_fields(path: str) -> dict[str, str]:
    with suppress(OSError), open(path, errors="replace") as file:
        return {key: value.strip() for key, _, value in (line.partition(":") for line in file)}
    return {}
