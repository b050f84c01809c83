"""A task's log store, as its approval keeps it, and what every kind of store provides."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from skyiac.record import Record

if TYPE_CHECKING:
    from skyiac.spec.model import Model

Complaint = tuple[str, str]
"""A key of the store's section, and what is wrong with it."""


class Destination(Record):
    store: str
    settings: dict[str, Any] = {}
    """The store's section of the config, without its key and its labels."""
    own_labels: dict[str, str] = {}
    key_file: str | None = None
    """Its path on the client, as written. Its content is stored nowhere."""
    collector: str | None = None
    project: str = ""
    stack: str = ""
    task: str = ""
    owner: str = ""


class LogStore(Protocol):
    config: "type[Model]"
    """Validates `config.logs.NAME`. It has `credentials_file`, and the key that `labels_key` names."""
    title: str
    labels_key: str
    """What its section calls the user's labels."""
    has_labels: bool
    """Otherwise each line is a JSON document that holds them."""
    key_variable: str
    needs: str
    """The permissions that a writer must have."""

    def errors(self, destination: Destination, *, is_on_its_cloud: bool) -> Iterator[Complaint]: ...

    def caveats(self, destination: Destination) -> Iterator[Complaint]:
        """For a writer whose permissions are not skyiac's to set."""

    def where(self, destination: Destination, region: str | None) -> str:
        """For the plan. `region` is that of the nodes."""

    def exporter(self, destination: Destination, region: str | None) -> dict[str, Any]:
        """The collector's settings."""

    def personal_files(self) -> list[Path]:
        """Where the user's own credentials are."""

    def key_in(self, text: str) -> str:
        """Just what the node needs of a credentials file. A ValueError says what is wrong, and quotes none of it."""
