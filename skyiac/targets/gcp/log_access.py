"""Lets a task's own service account write to Cloud Logging."""

from typing import Any

from skyiac.names import digest
from skyiac.targets.gcp.cloud_logging import WRITER


def membership(settings: dict[str, Any], own_project: str, member: str) -> tuple[dict[str, str], str]:
    """Its inputs, and what its name ends in. Another project makes it another resource."""
    named = settings.get("project_id")
    suffix = f"+logs-{digest(named)[:6]}" if named else "+logs"
    return {"project": named or own_project, "role": WRITER, "member": member}, suffix
