"""Loads a log store by the name of its cloud, and turns a task's `config.logs` into its settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from skyiac.plugins import PluginError, descriptor_of, descriptors, load_part
from skyiac.targets.log_stores.destination import Destination, LogStore

if TYPE_CHECKING:
    from skyiac.spec.loading.load import LoadedTask


def store_named(name: str) -> LogStore:
    if (reference := descriptor_of(name).log_store) is None:
        raise PluginError(f"The target {name} has no log store. Name another in config.logs.store.")
    store: LogStore = load_part(name, reference)()
    return store


def destination_of(task: LoadedTask) -> Destination | None:
    logs = task.config.logs
    if logs is None or logs.store not in descriptors():
        return None
    section = logs.sections.get(logs.store)
    settings = section.model_dump(exclude_defaults=True) if section else {}
    labels, key_file = settings.pop(store_named(logs.store).labels_key, {}), settings.pop("credentials_file", None)
    return Destination(
        store=logs.store,
        settings=settings,
        own_labels=labels,
        key_file=key_file or None,
        collector=logs.collector,
        task=task.name,
    )


def written_to_by_nodes(task: LoadedTask, cloud: str) -> dict[str, Any] | None:
    """The settings of a store that nodes on this cloud write to as themselves, and so need permissions for."""
    destination = destination_of(task)
    return destination.settings if destination and destination.store == cloud and not destination.key_file else None


def shipping_settings(destination: Destination, region: str | None) -> dict[str, Any]:
    """Returns the agent's settings for shipping logs. They hold no secret."""
    store = store_named(destination.store)
    return {
        "exporter": store.exporter(destination, region),
        "labels": {"project": destination.project, "stack": destination.stack, "task": destination.task},
        "own_labels": destination.own_labels,
        "has_labels": store.has_labels,
        "key_variable": store.key_variable if destination.key_file else None,
        "collector": destination.collector,
        "cache": None,
    }


def describe(destination: Destination, region: str | None) -> str:
    store = store_named(destination.store)
    writer = f"with the key in {destination.key_file}" if destination.key_file else "with the nodes' identity"
    return f"to {store.title}, {store.where(destination, region)}, {writer}"
