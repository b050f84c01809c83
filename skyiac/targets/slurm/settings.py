"""Resolves `config.slurm` for one task in one partition, and reports the fields that Slurm cannot honour."""

import re
from dataclasses import dataclass
from functools import cached_property

from skyiac.errors import Diagnostic
from skyiac.spec.scripts import calls, check_registry_login
from skyiac.spec.tree import Findings, YamlNode
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.hosts.settings import about, settings_for
from skyiac.targets.hosts.validate import check_hosts
from skyiac.targets.slurm.config import SlurmClusterConfig
from skyiac.targets.slurm.on_node.images import is_a_path
from skyiac.targets.slurm.script import why_not_a_value, why_not_an_option

_REFERENCE = re.compile(r"\w[\w./:@-]*", re.ASCII)


@dataclass(frozen=True)
class Settings:
    query: PlacementQuery
    cluster: str
    partition: str = ""

    @cached_property
    def written(self) -> YamlNode:
        scope = ("cluster_configs", self.cluster)
        return settings_for(self.query, "slurm", scope, (*scope, "partition_configs", self.partition))

    @cached_property
    def values(self) -> SlurmClusterConfig:
        return SlurmClusterConfig.model_validate(self.written.without("allowed_clusters", "cluster_configs").data())

    def diagnostic(self, message: str, *path: str) -> Diagnostic:
        return about(self.written, "slurm", message, *path)

    @property
    def options(self) -> dict[str, str | bool]:
        """The sbatch options as they were typed, since YAML would read a time of 1:00:00 as 3600."""
        quota, written = self.values.quota, self.written.get("sbatch_options") or YamlNode({}, "")
        own = {key.replace("_", "-"): value for key, value in written.fields.items() if value.value is not None}
        found = {name: value.value if isinstance(value.value, bool) else value.text for name, value in own.items()}
        named = {"account": quota.account, "qos": quota.queue} if quota else {}
        return found | {name: value for name, value in named.items() if value}

    @property
    def image(self) -> str | None:
        images = self.query.request.fields.image_id or {}
        found = images.get(self.cluster) or images.get("docker") or images.get("*")
        return found and found.removeprefix("docker:")

    def check_values(self, findings: Findings) -> None:
        values = self.values
        for key, value in values.sbatch_options.items():
            if value is not None and (why := why_not_an_option(key.replace("_", "-"), value)):
                findings.errors.append(self.diagnostic(why, "sbatch_options", key))
        for key, value in values.quota.given().items() if values.quota else ():
            findings.errors += [self.diagnostic(why, "quota", key) for why in filter(None, [why_not_a_value(value)])]
        for path, mount in values.container_mounts.items():
            if why := why_not_bound(path) or why_not_bound(mount.host_path):
                findings.errors.append(self.diagnostic(why, "container_mounts", path))
        if values.submit_as_user or values.username_map:
            message = "has no effect: there is no server, so each job is submitted by whoever logs in."
            findings.warnings.append(
                self.diagnostic(message, "submit_as_user" if values.submit_as_user else "username_map")
            )
        image = self.image
        if self.query.request.fields.image_id and not (image and _is_an_image(image)):
            message = "is no container image. Write docker:NAME, or the path of an image file, or add --image-id none."
            findings.errors.append(self.query.diagnostic(message, "image_id"))


def _is_an_image(image: str) -> bool:
    if is_a_path(image):
        return image.isprintable()
    return bool(_REFERENCE.fullmatch(image)) and not image.startswith(("ami-", "projects/", "skypilot:"))


def why_not_bound(path: str) -> str | None:
    is_plain = path.startswith("/") and path.isprintable() and not re.search(r'[,:"\\]', path)
    return None if is_plain else f"{path!r} cannot be shown in a container. Write a whole path, with no ',' or ':'."


def check(query: PlacementQuery) -> Findings:
    findings, task, request = check_hosts(query, "slurm"), query.task, query.request
    if (timer := request.fields.autostop) and not timer.down:
        message = f"an allocation cannot stop, only end. Write {{idle_minutes: {timer.idle_minutes}, down: true}}."
        findings.errors.append(query.diagnostic(message, "autostop"))
    if request.accelerator and request.accelerator.count < 1:
        findings.warnings.append(query.diagnostic("takes a whole GPU on Slurm.", "accelerators"))
    if request.fields.arch:
        findings.warnings.append(query.diagnostic("has no effect on slurm. Name a partition.", "arch"))
    for key in (key for key in ("setup", "run") if calls("sudo", getattr(task.spec, key))):
        message = "calls sudo, which a cluster's users seldom may. Use a container image, or `module load`."
        if not request.fields.image_id:
            findings.warnings.append(task.source.diagnostic(message, key))
    for name in filter(None, (request.location.region, request.location.zone)):
        if not re.fullmatch(r"[\w.+-]+", name):
            findings.errors.append(query.diagnostic(f"{name!r} is not the name of one cluster or partition.", "infra"))
    check_registry_login(task, findings)
    return findings
