"""Checks of a task that several targets make alike."""

from skyiac.spec.config import POD_ONLY_SETTINGS, QUEUE_LABEL
from skyiac.spec.scripts import without_comments
from skyiac.spec.tree import Findings
from skyiac.targets.api.target import PlacementQuery


def refuse_secret_files(
    query: PlacementQuery, findings: Findings, why: str = "a secret cannot be mounted as a file"
) -> None:
    if any(secret.mount_path for secret in query.task.spec.managed_secrets.values()):
        message = f"{why}. Write it out from its variable in 'setup'."
        findings.errors.append(query.task.source.says(message, "managed_secrets"))


def refuse_pod_settings(query: PlacementQuery, findings: Findings, advice: str) -> None:
    """They keep a task that names no infra on Kubernetes."""
    if query.request.location.cloud is not None:
        return
    source, message = query.task.source, f"is for Kubernetes only. {advice}"
    if QUEUE_LABEL in query.request.fields.labels:
        findings.errors.append(source.says(message, "resources", "labels", QUEUE_LABEL))
    for key in (key for key in POD_ONLY_SETTINGS if source.get("config", "kubernetes", key)):
        findings.errors.append(source.says(message, "config", "kubernetes", key))


def warn_of_templates(query: PlacementQuery, findings: Findings) -> None:
    task = query.task
    for key in (key for key in ("setup", "run") if "sky_templates" in without_comments(getattr(task.spec, key))):
        findings.warnings.append(task.source.says("uses ~/sky_templates, which only SkyPilot's own nodes have.", key))
