"""Serves reads at any offset of one open file from a few sequential downloads."""

from __future__ import annotations

import errno
import threading
import time

from .client import SECOND, BucketClient, Download, Version

_MOST_DOWNLOADS, _ATTEMPTS = 4, 3
_LONGEST_SKIP = 4 << 20  # reading this far takes about as long as a new request
_LARGEST_IN_MEMORY, _RECENT_SECONDS = 1 << 20, 60


class BucketReader:
    def __init__(self, client: BucketClient) -> None:
        self._client, self._lock = client, threading.Lock()
        self._idle: list[Download] = []
        self._whole: bytes | None = None

    def begin(self, name: str) -> Version:
        """Starts to download the object as it is now, so that it can be read through even if it is then replaced."""
        download = self._client.download(name)
        self._keep(download)
        if download.version.size <= _LARGEST_IN_MEMORY:
            self._whole = self.read(name, download.version, 0, download.version.size)
            self.close()
        return download.version

    def is_current(self, name: str, version: Version) -> bool:
        """Confirms a version that a download matches to the second. Only a recent one is checked with the bucket."""
        return time.time() - version.modified_ns / SECOND > _RECENT_SECONDS or self._client.version(name) == version

    def read(self, name: str | None, version: Version, offset: int, size: int) -> bytes:
        """Fails with ESTALE rather than mix two versions. `name` is None if the object is known to have gone."""
        if self._whole is not None:
            return self._whole[offset : offset + size]
        if offset >= version.size:
            return b""
        attempts = _ATTEMPTS + len(self._idle)  # a store closes the connections that have been idle for long
        while True:
            download = self._take(offset) or self._start(name, version, offset)
            try:
                download.read(offset - download.position)
                data = download.read(size)
            except OSError:
                download.close()
                if not (attempts := attempts - 1):
                    raise
            else:
                self._keep(download)
                return data

    def _start(self, name: str | None, version: Version, offset: int) -> Download:
        stale = OSError(errno.ESTALE, "the file was replaced or deleted while it was being read")
        if name is None:
            raise stale
        try:
            download = self._client.download(name, offset)
        except FileNotFoundError:
            raise stale from None
        if download.version != version.to_the_second or not self.is_current(name, version):
            download.close()
            raise stale
        return download

    def _take(self, offset: int) -> Download | None:
        with self._lock:
            near = [download for download in self._idle if 0 <= offset - download.position <= _LONGEST_SKIP]
            if not near:
                return None
            self._idle.remove(nearest := max(near, key=lambda download: download.position))
            return nearest

    def _keep(self, download: Download) -> None:
        with self._lock:
            self._idle.append(download)
            if len(self._idle) > _MOST_DOWNLOADS:
                self._idle.pop(0).close()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().close()
