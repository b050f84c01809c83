"""The marker that `state move` writes to both backends, so that only one copy of a state is ever in use."""

import time
from typing import Literal

from pydantic import Field

from skyiac.errors import SkyiacError
from skyiac.names import who
from skyiac.record import Record
from skyiac.state.ledger import parse_stored
from skyiac.state.store import Store

KEY = "skyiac/move.json"


class MoveMarker(Record):
    format_version: int = 1
    phase: Literal["leaving", "left", "arriving"]
    other_end: str
    at: float = Field(default_factory=time.time)
    by: str = Field(default_factory=who)

    def refusal(self, location: str) -> SkyiacError:
        if self.phase == "left":
            return SkyiacError(
                f"The state in {location} was moved by {self.by}. Set backend.url in Pulumi.yaml, or SKYIAC_STATE, to "
                f"{self.other_end}"
            )
        source, destination = (location, self.other_end) if self.phase == "leaving" else (self.other_end, location)
        return SkyiacError(
            f"{self.by} has begun to move the state from {source} to {destination}. Wait for that or, if it was cut "
            f"short, finish it: SKYIAC_STATE='{source}' skyiac state move '{destination}'"
        )


def read_marker(store: Store) -> MoveMarker | None:
    raw = store.read(KEY)
    return None if raw is None else parse_stored(MoveMarker.model_validate_json, raw, KEY)


def write_marker(store: Store, marker: MoveMarker) -> None:
    store.write(KEY, marker.model_dump_json().encode())
