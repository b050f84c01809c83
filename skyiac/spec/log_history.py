"""The limits on a task's old logs."""

import math
import re
from typing import Annotated

from skyiac.spec.model import Model, quoted, read_with
from skyiac.spec.units import parse_minutes

_SIZE = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?([kmgt])(?:i?b)?", re.IGNORECASE | re.ASCII)


def _parse_size(value: object) -> int:
    match = _SIZE.fullmatch(str(value).strip())
    size = math.ceil(float(match[1]) * 1024 ** ("kmgt".index(match[2].lower()) + 1)) if match else 0
    if size < 1024:
        raise ValueError(f"{quoted(value)} is not a size of 1KB or more. Write it with its unit, as 500MB or 2GB.")
    return size


def _parse_age(value: object) -> int:
    # A unit is required: elsewhere a bare number means minutes, and a user who meant days would lose logs.
    if not re.fullmatch(r"[\d.]+ ?[mhdw]", str(value).strip().lower()) or not (minutes := parse_minutes(value)):
        raise ValueError(f"{quoted(value)} is not an age. Write it with its unit, as 12h, 30d or 52w.")
    return minutes


class LogHistory(Model):
    max_size: Annotated[int, read_with(_parse_size, str)] | None = None
    """The limit on the total size of a task's old logs, in the state and on each node. The default is 1GB."""
    max_age: Annotated[int, read_with(_parse_age, str)] | None = None
    """How long a log is kept after its job ends. The default is 90d."""
