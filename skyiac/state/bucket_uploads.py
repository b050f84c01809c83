"""Records what was last uploaded to each bucket, so that a file overwrites an object only if it changed locally.

Otherwise each `up` would replace a checkpoint that the job has updated with the initial one.
"""

import json
from collections.abc import Mapping

from skyiac.names import digest
from skyiac.state.ledger import parse_stored
from skyiac.state.stack import StackState


def last_uploaded(stack: StackState, bucket: str) -> dict[str, str]:
    """Maps the path of each uploaded file in the bucket to the hash of its content."""
    raw = stack.store.read(key := _key(stack, bucket))
    return {} if raw is None else dict(parse_stored(lambda raw: json.loads(raw)["files"], raw, key))


def note_uploaded(stack: StackState, bucket: str, before: Mapping[str, str], now: Mapping[str, str]) -> None:
    if (files := {**before, **now}) != before:
        stack.store.write(_key(stack, bucket), json.dumps({"format_version": 1, "files": files}).encode())


def _key(stack: StackState, bucket: str) -> str:
    return stack.key("seeds", f"{digest(bucket)[:16]}.json")
