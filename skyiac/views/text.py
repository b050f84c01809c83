"""Small pieces that every text view uses."""

import os
import re
from collections.abc import Sequence
from typing import IO

_COLOURS = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33"}


def escape_controls(text: str) -> str:
    """Escapes control characters, so that a name or value from someone else's file cannot control the terminal."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
    return re.sub(unsafe, lambda match: match[0].encode("unicode_escape").decode(), text)


class Style:
    """Escapes text, and colours it if the stream is a terminal and NO_COLOR is not set."""

    def __init__(self, stream: IO[str] | None = None) -> None:
        self._is_on = bool(stream and stream.isatty() and "NO_COLOR" not in os.environ)

    def __call__(self, text: str, colour: str) -> str:
        return f"\x1b[{_COLOURS[colour]}m{escape_controls(text)}\x1b[0m" if self._is_on else escape_controls(text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(header), *([escape_controls(str(cell)).replace("\n", " ") for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(0, seconds):.0f} s"


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"
