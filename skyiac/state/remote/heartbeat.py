"""Keeps a remote lock alive, and knows when it can no longer be counted on."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from skyiac.events import timed
from skyiac.state.errors import StateError

_log = logging.getLogger(__name__)

BEAT_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
"""After so long a silence, others take the holder for dead."""
_GIVE_UP_SECONDS = 45.0


class Heartbeat:
    def __init__(self, renew: Callable[[], bool]) -> None:
        """`renew` says whether the lock is still this holder's."""
        self._renew, self._ended = renew, threading.Event()
        self._renewed_at = time.time()  # the monotonic clock stands still while a laptop sleeps
        self._is_lost = False
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    @property
    def is_lost(self) -> bool:
        """A holder gives up well before others may take over."""
        self._is_lost |= time.time() - self._renewed_at > _GIVE_UP_SECONDS
        return self._is_lost

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS) and not self.is_lost:
            asked_at = time.time()
            with suppress(StateError), timed(_log, "Renewing the lock"):  # the next beat may get through
                if self._renew():
                    self._renewed_at = asked_at
                else:
                    _log.debug("The lock no longer belongs to this process")
                    self._is_lost = True
