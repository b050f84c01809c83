"""Sends the content of files over a channel, and puts files, links and folders in place."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
from contextlib import contextmanager, suppress
from typing import IO, Iterator, NamedTuple, Protocol

from ..protocol.wire import CHUNK_BYTES, AgentError, Channel, Message
from .paths import remove

FILE, LINK, FOLDER = "file", "link", "folder"


class Entry(NamedTuple):
    path: str
    kind: str
    mode: int
    size: int
    content: str
    """A file's SHA-256 (empty if it is not to be checked), or a link's target."""


class Frames(Protocol):
    """A source of frames: a channel, or a local replay of what a channel would deliver."""

    def receive(self) -> tuple[Message, bytes]: ...


def describe(source: str, path: str, status: os.stat_result) -> Entry | None:
    """Returns the entry for a file, link or folder, and None for a socket, pipe or device."""
    mode = status.st_mode
    if stat.S_ISLNK(mode):
        return Entry(path, LINK, 0, 0, os.readlink(source))
    if stat.S_ISDIR(mode):
        return Entry(path, FOLDER, mode & 0o777, 0, "")
    return Entry(path, FILE, mode & 0o777, status.st_size, "") if stat.S_ISREG(mode) else None


def sha256_of(file: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while data := file.read(CHUNK_BYTES):
        digest.update(data)
    return digest.hexdigest()


def content_frames(source: str) -> Iterator[tuple[Message, bytes]]:
    with open(source, "rb", buffering=0) as file:
        # Asking for a whole chunk of a small file would cost more than reading it.
        data = file.read(min(CHUNK_BYTES, os.fstat(file.fileno()).st_size + 1))
        while following := file.read(CHUNK_BYTES if len(data) == CHUNK_BYTES else 4096):
            yield {"more": True}, data
            data = following
        yield {}, data


def send_content(channel: Channel, source: str) -> None:
    for message, data in content_frames(source):
        channel.send(message, data, flush=False)


def receive_content(frames: Frames, entry: Entry, descriptor: int) -> None:
    digest, more = hashlib.sha256(), True
    while more:
        message, data = frames.receive()
        more = message.get("more", False)
        if entry.content:
            digest.update(data)
        while data:
            data = data[os.write(descriptor, data) :]
    if entry.content and digest.hexdigest() != entry.content:
        raise AgentError(f"{entry.path} has changed since the plan was made. Run the command again.")


def place(frames: Frames | None, entry: Entry, target: str) -> None:
    """Writes one entry, reading a file's content from `frames`. It replaces any file or link at `target`."""
    if entry.kind == FOLDER:
        os.makedirs(target, mode=entry.mode | 0o700, exist_ok=True)
        return
    with _whole_or_not_at_all(target) as unfinished:
        if entry.kind == LINK:
            os.symlink(entry.content, unfinished)
            return
        assert frames
        descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
        try:
            receive_content(frames, entry, descriptor)
            os.fchmod(descriptor, entry.mode & 0o777)
        finally:
            os.close(descriptor)


def place_copy(source: str, entry: Entry, target: str) -> None:
    with _whole_or_not_at_all(target) as unfinished:
        shutil.copyfile(source, unfinished)
        os.chmod(unfinished, entry.mode & 0o777)


@contextmanager
def _whole_or_not_at_all(target: str) -> Iterator[str]:
    unfinished = f"{target.rpartition('/')[0]}/.skyiac-{os.getpid()}"
    try:
        yield unfinished
        os.replace(unfinished, target)
    except BaseException:
        with suppress(OSError):
            remove(unfinished)
        raise
