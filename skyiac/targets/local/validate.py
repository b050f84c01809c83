"""Reports the fields that `local` cannot honour or ignores."""

import os
import platform

from skyiac.spec.tree import Findings
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.hosts.on_node.probes import own_python, why_no_mount_namespace
from skyiac.targets.hosts.validate import check_folder_node, check_paths, warn_of_sudo
from skyiac.targets.local.config import LocalConfig
from skyiac.targets.local.folder import nodes_folder


def check(query: PlacementQuery) -> Findings:
    findings = check_folder_node(query, "local")
    fields, location, local = (
        query.request.fields,
        query.request.location,
        query.task.config.section("local", LocalConfig),
    )
    if location.region or location.zone:
        key = "infra" if fields.infra else "region" if location.region else "zone"
        findings.errors.append(query.diagnostic("local has no regions or zones. Write infra: local.", key))
    if fields.image_id:
        message = "local runs no images. To run here without it, add --image-id none."
        findings.errors.append(query.diagnostic(message, "image_id"))
    if fields.arch not in (None, platform.machine().replace("aarch64", "arm64")):
        message = f"this machine is an {platform.machine()}. Remove it to run here."
        findings.errors.append(query.diagnostic(message, "arch"))
    check_paths(query, findings, why_no_mount_namespace, (str(nodes_folder()), own_python()), os.path.realpath)
    warn_of_sudo(query, findings, "local", "this machine", is_allowed=bool(local and local.allow_sudo))
    return findings
