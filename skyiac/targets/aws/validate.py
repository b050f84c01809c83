"""Reports the fields of a task that AWS cannot honour, or treats only as hints. Makes no network call."""

import re

from skyiac.errors import Diagnostic
from skyiac.spec.tree import Findings
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.vm.request import instance_request_for
from skyiac.targets.vm.validate import labels_of, require_down

_TAG = r"[\w .:/=+@-]"
_MOST_TAGS, _LARGEST_DISK_GB, _SMALLEST_DISK_GB, _MOST_RULES = 44, 16384, 8, 58
_LONGEST_COMMANDS = 3000


def check(query: PlacementQuery, findings: Findings) -> None:
    fields, labels = query.request.fields, labels_of(query, "aws")
    if fields.use_spot:
        require_down(query, "spot machines on AWS", findings)
    for key, value in labels.items():
        if not (re.fullmatch(f"{_TAG}{{1,127}}", key) and re.fullmatch(f"{_TAG}{{0,256}}", value)) or key[:4] == "aws:":
            message = f"{key}: '{value}' is not a tag. Use letters, digits, spaces and _.:/=+-@, and no aws: prefix."
            findings.errors.append(query.diagnostic(message, "labels"))
    if len(labels) > _MOST_TAGS:
        findings.errors.append(query.diagnostic(f"AWS has room for {_MOST_TAGS} of yours. Use fewer.", "labels"))
    if not _SMALLEST_DISK_GB <= fields.disk_size <= _LARGEST_DISK_GB:
        message = f"a root volume on AWS has {_SMALLEST_DISK_GB} to {_LARGEST_DISK_GB} GB."
        findings.errors.append(query.diagnostic(message, "disk_size"))
    if fields.accelerator_args:
        findings.warnings.append(query.diagnostic("is for TPUs, and has no effect on aws.", "accelerator_args"))
    if not findings.errors:
        _check_request(query, findings)


def _check_request(query: PlacementQuery, findings: Findings) -> None:
    request = instance_request_for(query, "aws", "")
    settings = request.settings

    def diagnostic(message: str, key: str) -> Diagnostic:
        return query.task.source.diagnostic(message, "config", "aws", key)

    for image in (image for image in request.images.values() if not re.fullmatch(r"ami-[0-9a-f]{8,17}", image)):
        message = f"'{image}' is not an AMI's id. Write ami-..., or docker:IMAGE for a container."
        findings.errors.append(query.diagnostic(message, "image_id"))
    rules = sum(len(opened.ports) * len(opened.sources) for opened in request.open_ports)
    if rules + (len(request.ports) if request.peers else 0) > _MOST_RULES:
        message = f"a security group takes {_MOST_RULES} pairs of a port and a source. Use ranges, as 8000-8100."
        findings.errors.append(query.diagnostic(message, "ports"))
    if settings.get("use_ssm"):
        message = "is not supported. Set use_internal_ips, and an ssh_proxy_command that goes through a bastion."
        findings.errors.append(diagnostic(message, "use_ssm"))
    commands = settings.get("post_provision_runcmd") or []
    if not isinstance(commands, list) or len(str(commands)) > _LONGEST_COMMANDS:
        message = f"must be a list of commands, of at most {_LONGEST_COMMANDS} characters. Move the rest to `setup`."
        findings.errors.append(diagnostic(message, "post_provision_runcmd"))
    if settings.get("disk_encrypted") is False:
        findings.warnings.append(diagnostic("has no effect: disks are always encrypted.", "disk_encrypted"))
    if settings.get("security_group_name") and (
        request.ports or settings.keys() & {"source_ranges", "ssh_source_ranges"}
    ):
        findings.warnings.append(
            diagnostic("is yours, so skyiac opens and narrows nothing in it.", "security_group_name")
        )
    if request.identity and (request.timers["max_minutes"] or (request.timers["autostop"] or {}).get("down")):
        message = "must allow ec2:TerminateInstances on the nodes. Otherwise they only stop, and their disks bill on."
        findings.warnings.append(diagnostic(message, "remote_identity"))
