"""The kinds of object that this target makes, and the names and marks that it gives them."""

import re
from dataclasses import dataclass
from typing import Any

from skyiac.graph import Resource
from skyiac.names import ascii_name, digest

Manifest = dict[str, Any]

POD = "kubernetes:core/v1:Pod"
SERVICE = "kubernetes:core/v1:Service"
CLAIM = "kubernetes:core/v1:PersistentVolumeClaim"
VOLUME = "kubernetes:core/v1:PersistentVolume"
INGRESS = "kubernetes:networking.k8s.io/v1:Ingress"

OWNER = "skyiac/owner"
DATA_OWNER = "skyiac/data-owner"
"""Unlike OWNER, it marks nothing for a sweep."""
CLUSTER = "skyiac/cluster"
RANK = "skyiac/rank"
DIGEST = "skyiac/digest"
HAS_DEFERRED_JOB = "skyiac/parcel"
KEEP_OUTCOME = "skyiac/keep-outcome"
CONTAINER = "skyiac"

KUEUE = "kueue.x-k8s.io"
GROUP_LABEL = f"{KUEUE}/pod-group-name"
PRIORITY_LABEL = f"{KUEUE}/priority-class"
RUN_SECONDS = f"provreq.{KUEUE}/maxRunDurationSeconds"


def dns_label(text: str, length: int) -> str:
    """Starts with a letter, as a Service's name must."""
    label = "-".join(re.findall(r"[a-z0-9]+", ascii_name(text).lower()))
    return (label if label[:1].isalpha() else f"x{label}")[:length].rstrip("-")


def owner_mark(owner: str) -> str:
    return digest(owner)[:16]


def cluster_name(owner: str, task: str) -> str:
    """Leaves room for a group's digest and a rank within the 63 characters of a host name."""
    stack = owner.rpartition("-")[0]
    readable = task if task.startswith(stack) else f"{stack}-{task}"
    return f"{dns_label(readable, 36)}-{digest([owner, task])[:8]}"


def deferred_job_secret(pod_name: str) -> str:
    return f"{pod_name.rpartition('-')[0]}-job"


def pull_secret(cluster: str) -> str:
    return f"{cluster}-pull"


def resource_for(name: str, manifest: Manifest, context: str | None) -> Resource:
    """The engine is not to wait for anything: a pod may be queued for days, and the executor says why."""
    version = manifest["apiVersion"]
    notes = {"pulumi.com/skipAwait": "true", DIGEST: digest([manifest, context])[:16]}
    if manifest["kind"] == "Pod":
        notes["pulumi.com/deletionPropagationPolicy"] = "background"
    else:
        notes |= {"pulumi.com/patchForce": "true", "pulumi.com/timeoutSeconds": "90"}
    metadata = {**manifest["metadata"], "annotations": {**manifest["metadata"].get("annotations", {}), **notes}}
    return Resource(
        type=f"kubernetes:{version if '/' in version else 'core/' + version}:{manifest['kind']}",
        name=name,
        inputs={**manifest, "metadata": metadata},
        provider={"context": context} if context else {},
    )


@dataclass(frozen=True)
class Address:
    """Where an object is, or would be."""

    context: str
    api_version: str
    kind: str
    namespace: str | None
    name: str = ""

    @classmethod
    def of(cls, resource: Resource) -> "Address":
        manifest, metadata = resource.inputs, resource.inputs["metadata"]
        context = (resource.provider or {}).get("context", "")
        return cls(context, manifest["apiVersion"], manifest["kind"], metadata.get("namespace"), metadata["name"])

    def beside(self, kind: str, name: str = "", api_version: str = "v1") -> "Address":
        return Address(self.context, api_version, kind, self.namespace, name)

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    @property
    def plural(self) -> str:
        return self.kind.lower() + ("es" if self.kind.endswith("s") else "s")

    @property
    def collection(self) -> str:
        scope = f"/namespaces/{self.namespace}" if self.namespace else ""
        return f"/{'apis' if self.group else 'api'}/{self.api_version}{scope}/{self.plural}"

    @property
    def path(self) -> str:
        return f"{self.collection}/{self.name}"

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"
