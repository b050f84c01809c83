"""The debug log that `--debug` writes to standard error."""

import logging
import platform
import sys

from skyiac import __version__
from skyiac.views.text import escape_controls


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """Escapes control characters, since a record may quote a file name from someone else's repository."""
        return escape_controls(super().format(record))


def enable_debug_log() -> None:
    """Configures only the `skyiac` logger. The debug logs of cloud SDKs and HTTP clients would print credentials."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter("%(asctime)s.%(msecs)03d %(name)s: %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("skyiac")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False  # a library may give the root logger a handler, which would repeat every line
    logger.debug("Running skyiac %s with Python %s on %s", __version__, platform.python_version(), sys.platform)
