"""Renews a remote lock in the background, and notices when the lock can no longer be relied on."""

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
"""If a lock has not been renewed for this long, other clients treat its holder as dead."""
_GIVE_UP_SECONDS = 45.0


class Heartbeat:
    def __init__(self, renew: Callable[[], bool]) -> None:
        """`renew` renews the lock, and returns whether this process still holds it."""
        self._renew, self._ended = renew, threading.Event()
        # This uses the wall clock, because the monotonic clock stands still while a laptop sleeps.
        self._renewed_at = time.time()
        self._is_lost = False
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    @property
    def is_lost(self) -> bool:
        """A holder that cannot renew its lock gives up well before other clients may take the lock over."""
        self._is_lost |= time.time() - self._renewed_at > _GIVE_UP_SECONDS
        return self._is_lost

    def stop(self) -> None:
        self._ended.set()
        self._thread.join()

    def _beat(self) -> None:
        while not self._ended.wait(BEAT_SECONDS) and not self.is_lost:
            requested_at = time.time()
            # A failed request is not fatal, since the next one may get through.
            with suppress(StateError), timed(_log, "Renewing the lock"):
                if self._renew():
                    self._renewed_at = requested_at
                else:
                    _log.debug("The lock no longer belongs to this process")
                    self._is_lost = True
