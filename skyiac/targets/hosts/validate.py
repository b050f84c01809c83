"""Validation for nodes that are folders on a shared machine: which fields are errors, and which have no effect."""

from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from skyiac.names import CONTROLLER
from skyiac.plugins import descriptors
from skyiac.spec.models import mounts
from skyiac.spec.models.resources import DEFAULT_DISK_GB
from skyiac.spec.scripts import calls
from skyiac.spec.tree import Findings
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.api.validate import (
    other_targets,
    refuse_pod_settings,
    refuse_secret_files,
    warn_of_templates,
    warn_of_unused_sections,
)
from skyiac.targets.log_stores.validate import check_log_store

_HINTS = ("use_spot", "disk_tier", "network_tier", "local_disk", "labels", "priority_class", "accelerator_args")
_NEEDED_BY_SCRIPTS = ("/bin", "/etc", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/dev/null")


def check_folder_node(query: PlacementQuery, infra: str) -> Findings:
    """Runs the checks that SSH pools, Slurm and `local` have in common."""
    findings, task, diagnostic = Findings(), query.task, query.task.source.diagnostic
    fields, no_effect = query.request.fields, f"has no effect on {infra}."
    if fields.instance_type:
        message = f"{infra} has no machine types. To run here without it, add --instance-type none."
        findings.errors.append(query.diagnostic(message, "instance_type"))
    findings.warnings += [query.diagnostic(no_effect, key) for key in _HINTS if getattr(fields, key)]
    refuse_secret_files(query, findings, f"{infra} cannot mount a secret as a file")
    refuse_pod_settings(query, findings, f"To run here without it, add --infra {infra}.")
    warn_of_unused_sections(query, findings, infra, (*other_targets(infra), "docker", "nvidia_gpus"))
    if task.source.get("config", "provision", "ssh_timeout"):
        findings.warnings.append(diagnostic(no_effect, "config", "provision", "ssh_timeout"))
    check_log_store(task, findings, "none")
    warn_of_templates(query, findings)
    return findings


def check_hosts(query: PlacementQuery, infra: str) -> Findings:
    findings = check_folder_node(query, infra)
    if query.request.fields.disk_size != DEFAULT_DISK_GB:
        findings.warnings.append(
            query.diagnostic(f"has no effect on {infra}, where nodes use the home folder.", "disk_size")
        )
    if query.task.name == CONTROLLER:
        here = " or ".join(name for name, descriptor in descriptors().items() if descriptor.runs_on_this_machine)
        message = f"cannot hold a controller, which needs your SSH login. Write {here}, on a machine that stays on."
        findings.errors.append(query.diagnostic(message, "infra"))
    check_paths(query, findings, lambda: None)
    return findings


def check_paths(
    query: PlacementQuery,
    findings: Findings,
    why_no_namespace: Callable[[], str | None],
    own_folders: Sequence[str] = (),
    resolve: Callable[[str], str] = str,
) -> None:
    """Checks absolute mount paths and a group's host names, both of which need a mount namespace for the node."""
    task, diagnostic = query.task, query.task.source.diagnostic
    written = [(field, key) for field in ("file_mounts", "volumes") for key in getattr(task.spec, field)]
    absolute = [(field, key) for field, key in written if key.startswith("/")]
    needs_names = task.membership is not None and task.membership.is_connected
    no_namespace = why_no_namespace() if absolute or needs_names else None
    for field, key in absolute:
        if reason := no_namespace or _why_not_at(resolve(mounts.destination(key)), own_folders):
            message = f"cannot be mounted at an absolute path: {reason}. Use a path in the node's home, as ~{key}."
            findings.errors.append(diagnostic(message, field, key))
    if needs_names and no_namespace:
        message = f"cannot find its group by name here: {no_namespace}. Set `inter_connection: false`."
        findings.errors.append(diagnostic(message, "name"))


def _why_not_at(path: str, own_folders: Sequence[str]) -> str | None:
    for needed in (*own_folders, *_NEEDED_BY_SCRIPTS):
        if PurePosixPath(needed).is_relative_to(path):
            return f"it would hide {needed}"
    if any(PurePosixPath(path).is_relative_to(folder) for folder in ("/proc", "/sys", *own_folders)):
        return "that part of the file system is not a task's to change"
    return None


def warn_of_sudo(query: PlacementQuery, findings: Findings, section: str, machine: str, *, is_allowed: bool) -> None:
    stopped = f"and will be stopped there, unless config.{section}.allow_sudo is true."
    for key in (key for key in ("setup", "run") if calls("sudo", getattr(query.task.spec, key))):
        consequence = f"which will change {machine} itself." if is_allowed else stopped
        findings.warnings.append(query.task.source.diagnostic(f"calls sudo, {consequence}", key))
