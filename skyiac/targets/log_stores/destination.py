"""A task's log store, as its approval keeps it, and what every kind of store provides."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from skyiac.record import Record

if TYPE_CHECKING:
    from skyiac.spec.models.base import Model

Complaint = tuple[str, str]
"""A key of the store's section, and what is wrong with it."""


class Destination(Record):
    """Where one task's logs are shipped. It is stored in the approval, and holds no key."""

    store: str
    settings: dict[str, Any] = {}
    """The store's section of the config, without its key and its labels."""
    own_labels: dict[str, str] = {}
    key_file: str | None = None
    """The key file's path on the client, as it was written. The file's content is never stored."""
    collector: str | None = None
    project: str = ""
    stack: str = ""
    task: str = ""
    owner: str = ""


class LogStore(Protocol):
    """A service that takes the logs of jobs, as named in `config.logs.store`."""

    config: "type[Model]"
    """Validates `config.logs.NAME`. It has `credentials_file`, and the key that `labels_key` names."""
    title: str
    labels_key: str
    """The key of the store's section that holds the user's labels."""
    has_labels: bool
    """The store has labels of its own. Otherwise each line is a JSON document that holds the labels."""
    key_variable: str
    needs: str
    """The permissions that a writer must have."""

    def errors(self, destination: Destination, *, is_on_its_cloud: bool) -> Iterator[Complaint]: ...

    def caveats(self, destination: Destination) -> Iterator[Complaint]:
        """Yields warnings that apply when the writer's permissions are not set by skyiac."""

    def where(self, destination: Destination, region: str | None) -> str:
        """Describes the destination for the plan. `region` is that of the nodes."""

    def exporter(self, destination: Destination, region: str | None) -> dict[str, Any]:
        """Returns the exporter's part of the collector's settings."""

    def personal_files(self) -> list[Path]:
        """Lists the files that hold the user's own credentials, which must never go to a node."""

    def key_in(self, text: str) -> str:
        """Returns just what a node needs of a credentials file. A ValueError says what is wrong without quoting it."""
