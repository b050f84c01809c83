"""Carries `config.logs` and `config.log_history` into an approved task, and from there into its nodes' settings."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from skyiac.state.approval import ApprovedTask
from skyiac.targets.log_stores.registry import describe, destination_of, shipping_settings
from skyiac.targets.registry import is_on_this_machine

if TYPE_CHECKING:
    from skyiac.spec.loading.load import LoadedTask


def with_logs(drafted: ApprovedTask, task: LoadedTask, project: str, stack: str, owner: str) -> ApprovedTask:
    """Returns the drafted task with its log store and its limits on log history."""
    destination, history = destination_of(task), task.config.log_history
    if destination and not destination.key_file and is_on_this_machine(drafted.pin):
        destination = None  # The plan warns that these logs are not shipped.
    if destination:
        destination = destination.model_copy(update={"project": project, "stack": stack, "owner": owner})
    limits = {"max_bytes": history.max_size, "max_minutes": history.max_age} if history else {}
    given = {key: value for key, value in limits.items() if value}
    return drafted.model_copy(update={"log_store": destination, "log_limits": given})


def log_settings(task: ApprovedTask) -> dict[str, Any]:
    """Returns only the log settings that are set, so that the settings digest of a task with none is unchanged."""
    order = task.log_store and shipping_settings(task.log_store, task.pin.placement.region)
    return {key: value for key, value in (("log_store", order), ("log_limits", task.log_limits)) if value}


def log_notes(task: ApprovedTask) -> dict[str, str]:
    return {"logs": describe(task.log_store, task.pin.placement.region)} if task.log_store else {}
