"""Checks whether a target's nodes can write to a task's log store. Makes no network call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from skyiac.errors import Diagnostic
from skyiac.spec.tree import Findings
from skyiac.targets.log_stores.destination import Destination
from skyiac.targets.log_stores.registry import destination_of, store_named

if TYPE_CHECKING:
    from skyiac.spec.loading.load import LoadedTask

_LONGEST_KEY, _LONGEST_VALUE, _MOST_BYTES = 128, 1024, 2048

Identity = Literal["planned", "users", "none"]
"""The nodes run as an identity that skyiac makes, as one that the user manages, or with none."""


def check_log_store(task: LoadedTask, findings: Findings, identity: Identity, cloud: str | None = None) -> None:
    """Adds errors and warnings about `config.logs`. `cloud` is the cloud of the nodes' identity, if that is known."""
    if (destination := destination_of(task)) is None:
        return
    name, store = destination.store, store_named(destination.store)

    def diagnostic(message: str, *path: str) -> Diagnostic:
        return task.source.diagnostic(message, "config", "logs", *path)

    sections = task.config.logs.sections if task.config.logs else {}
    for other in (other for other in sections if other != name and task.source.get("config", "logs", other)):
        findings.warnings.append(diagnostic(f"has no effect, because the store is {name}.", other))
    add_a_key = f"Name a key that may only write logs in config.logs.{name}.credentials_file."
    if identity == "none" and not destination.key_file:
        findings.warnings.append(
            diagnostic(f"nothing is shipped from here: nodes never get your credentials. {add_a_key}")
        )
        return
    findings.errors += [
        diagnostic(why, name, key) for key, why in store.errors(destination, is_on_its_cloud=cloud == name)
    ]
    if why := _why_not_labels(destination):
        findings.errors.append(diagnostic(why, name, store.labels_key))
    if destination.collector is not None and not destination.collector.startswith(("/", "~/")):
        findings.errors.append(diagnostic("must be the program's whole path on the node, from / or ~/.", "collector"))
    if not destination.key_file and cloud not in (None, name):
        findings.errors.append(diagnostic(f"nodes on {cloud} cannot write to {store.title} as themselves. {add_a_key}"))
    elif destination.key_file or identity == "users":
        findings.warnings += [diagnostic(why, name, key) for key, why in store.caveats(destination)]
        if not destination.key_file:
            message = "the nodes' identity (remote_identity) is yours, so the plan grants it nothing."
            findings.warnings.append(diagnostic(f"{message} It needs {store.needs}."))


def _why_not_labels(destination: Destination) -> str | None:
    labels = destination.own_labels
    for key, value in labels.items():
        if not 0 < len(key.encode()) <= _LONGEST_KEY or len(value.encode()) > _LONGEST_VALUE:
            return f"a key takes 1 to {_LONGEST_KEY} bytes, and a value up to {_LONGEST_VALUE}. Shorten '{key[:40]}'."
    if sum(len((key + value).encode()) for key, value in labels.items()) > _MOST_BYTES:
        return f"these go with every line, and may take {_MOST_BYTES} bytes in all. Use fewer."
    return None
