"""Which fields no cloud can honour, and which are only hints on one. Nobody is asked."""

import re
import shlex

from skyiac.infra.capabilities import refuse_pod_settings, refuse_secret_files, warn_of_templates
from skyiac.infra.log_stores.capabilities import check_log_store
from skyiac.infra.machines import names
from skyiac.infra.machines.order import NO_IDENTITY, for_this_task, settings_of, split_images
from skyiac.infra.machines.ports import kept_open
from skyiac.infra.target import Question
from skyiac.spec.registry_login import check_registry_login
from skyiac.spec.tree import Findings

_SECTIONS = ("local", "kubernetes", "slurm", "ssh", "azure", "vast", "nvidia_gpus")
_OWN_TAGS = (names.OWNER, names.TASK, names.RANK, names.CLUSTER, names.SPEC, "Name")


def check(question: Question, cloud: str) -> Findings:
    findings = Findings()
    _check_resources(question, cloud, findings)
    _check_ports(question, cloud, findings)
    _check_image(question, findings)
    refuse_secret_files(question, findings)
    _check_config(question, cloud, findings)
    return findings


def labels_of(question: Question, cloud: str) -> dict[str, str]:
    return {**settings_of(question, cloud).get("labels", {}), **question.request.fields.labels}


def require_down(question: Question, what: str, findings: Findings) -> None:
    autostop = question.request.fields.autostop
    if autostop and not autostop.down and not question.down:
        message = f"{what} cannot stop, only go. Write {{idle_minutes: {autostop.idle_minutes}, down: true}}."
        findings.errors.append(question.says(message, "autostop"))


def _check_resources(question: Question, cloud: str, findings: Findings) -> None:
    fields = question.request.fields
    for key in (key for key in labels_of(question, cloud) if key in _OWN_TAGS):
        findings.errors.append(question.says(f"{key} is set by skyiac. Use another key.", "labels"))
    if fields.priority_class:
        findings.warnings.append(question.says(f"is Kueue's, and has no effect on {cloud}.", "priority_class"))


def _check_ports(question: Question, cloud: str, findings: Findings) -> None:
    settings = settings_of(question, cloud)
    if kept := kept_open(question, cloud, settings):
        reach = "all private networks" if settings.get("use_internal_ips") else "the whole internet"
        message = (
            f"the nodes are older than private ports, and keep {', '.join(kept)} open to {reach}. "
            f"Add --upgrade to close that, or name who may connect in config.{cloud}.source_ranges."
        )
        findings.warnings.append(question.says(message, "ports"))


def _check_image(question: Question, findings: Findings) -> None:
    task, written = question.task, question.request.fields.image_id or {}
    container = split_images(question)[1]
    if any(image.startswith("skypilot:") for image in written.values()):
        findings.warnings.append(question.says("is SkyPilot's own, so the default image is used.", "image_id"))
    if len({image for image in written.values() if image.startswith("docker:")}) > 1:
        findings.errors.append(question.says("names several containers. Name one for all regions.", "image_id"))
    if container and not re.fullmatch(r"\w[\w./:@-]*", container, re.ASCII):
        message = f"'{container}' is not an image's name. Write docker:REGISTRY/NAME:TAG."
        findings.errors.append(question.says(message, "image_id"))
    if container:
        check_registry_login(task, findings)
    elif task.source.get("config", "docker"):
        findings.warnings.append(task.source.says("has no effect without a docker: image.", "config", "docker"))
    for option in task.config.docker.run_options if task.config.docker else ():
        try:
            shlex.split(option)
        except ValueError:
            findings.errors.append(task.source.says("has a quote that is not closed.", "config", "docker"))


def _check_config(question: Question, cloud: str, findings: Findings) -> None:
    task, says, settings = question.task, question.task.source.says, settings_of(question, cloud)
    refuse_pod_settings(question, findings, f"To run without it, add --infra {cloud}.")
    for section in (section for section in _SECTIONS if task.source.get("config", section)):
        findings.warnings.append(says(f"has no effect on {cloud}.", "config", section))
    if for_this_task(settings.get("remote_identity"), question) in ("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT"):
        message = "has no effect: nodes never get your credentials, and may do nothing more. Name an identity of yours."
        findings.warnings.append(says(message, "config", cloud, "remote_identity"))
    is_planned = for_this_task(settings.get("remote_identity"), question) in (None, *NO_IDENTITY)
    check_log_store(task, findings, "planned" if is_planned else "users", cloud)
    proxies = settings.get("ssh_proxy_command")
    for command in proxies.values() if isinstance(proxies, dict) else [proxies]:
        if command is not None and (not isinstance(command, str) or "\n" in command.strip()):
            findings.errors.append(says("must be one line of text.", "config", cloud, "ssh_proxy_command"))
    warn_of_templates(question, findings)
