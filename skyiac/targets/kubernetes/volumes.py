"""A task's storage in its pods, and the objects that S3's CSI driver takes beside them."""

from collections.abc import Sequence

from skyiac.graph import Resource
from skyiac.names import digest
from skyiac.storage.model import Mount
from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.names import Manifest
from skyiac.targets.kubernetes.settings import Settings
from skyiac.targets.kubernetes.site import DRIVERS


def pod_patch(settings: Settings, mounts: Sequence[Mount]) -> Manifest:
    volumes, container = {}, dict[str, object]()
    placed = []
    for mount in (one for one in mounts if one.folder):
        source = _source(settings, mount)
        name = f"data-{digest(source)[:8]}"  # a pod can have a claim only once
        volumes[name] = {"name": name, **source}
        within = {"subPath": mount.sub_path} if mount.sub_path and mount.folder == mount.destination else {}
        only_read = {"readOnly": True} if mount.read_only and (mount.remote or not mount.has_uploads) else {}
        placed.append({"name": name, "mountPath": mount.folder, **within, **only_read})
    if any(one.is_privileged for one in mounts):
        container["securityContext"] = {"privileged": True}
    if not (placed or container):
        return {}
    patch: Manifest = {"spec": {"volumes": [*volumes.values()], "containers": [{**container, "volumeMounts": placed}]}}
    if any("csi" in one for one in volumes.values()):
        # With the usual limits, the driver's sidecar is killed for memory by a large checkpoint.
        limits = {f"gke-gcsfuse/{what}-limit": "0" for what in ("cpu", "memory", "ephemeral-storage")}
        patch["metadata"] = {"annotations": {"gke-gcsfuse/volumes": "true", **limits}}
    return patch


def _stays_with(settings: Settings, mount: Mount, options: str) -> bool:
    """Whether the pods that are to stay have this mount with these options. Any others would replace them."""
    pin = settings.query.staying
    if pin is None or not any((one.destination, one.mode) == (mount.destination, mount.mode) for one in pin.mounts):
        return False
    volumes = (volume for one in pin.resources if one.type == names.POD for volume in one.inputs["spec"]["volumes"])
    wanted = {"bucketName": mount.remote and mount.remote.bucket, "mountOptions": options}
    return any(volume.get("csi", {}).get("volumeAttributes") == wanted for volume in volumes)


def _source(settings: Settings, mount: Mount) -> Manifest:
    if mount.remote and mount.remote.store == "gcs":
        options = "implicit-dirs,rename-dir-limit=100000,file-mode=777,dir-mode=777"
        # By default the driver would miss another pod's changes for up to a minute.
        if mount.mode == "MOUNT" and not _stays_with(settings, mount, options):
            options += ",metadata-cache:ttl-secs:0,metadata-cache:negative-ttl-secs:0"
        attributes = {"bucketName": mount.remote.bucket, "mountOptions": options}
        attributes |= {"fileCacheCapacity": "10Gi"} if mount.mode == "MOUNT_CACHED" else {}
        return {"csi": {"driver": DRIVERS["gcs"], "volumeAttributes": attributes}}
    if mount.remote:
        return {"persistentVolumeClaim": {"claimName": _s3_claim(settings, mount.remote.bucket)}}
    if mount.data:
        return {"persistentVolumeClaim": {"claimName": mount.data.name}}
    return {"hostPath": {"path": mount.host_path, "type": "DirectoryOrCreate"}}


def _s3_claim(settings: Settings, bucket: str) -> str:
    return f"{names.cluster_name(settings.query.owner, settings.query.task.name)}-{digest(bucket)[:6]}"


def for_the_s3_driver(settings: Settings, mounts: Sequence[Mount], namespace: str, labels: Manifest) -> list[Resource]:
    """It provisions nothing, so each bucket is a volume of the cluster and a claim on it. Neither holds the data."""
    found = []
    for bucket in dict.fromkeys(
        one.remote.bucket for one in mounts if one.folder and one.remote and one.remote.kind == "s3"
    ):
        name = _s3_claim(settings, bucket)
        volume, common = f"{name}-{digest(namespace)[:6]}", {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        specs = {
            "PersistentVolume": {
                "capacity": {"storage": "1Gi"},
                "claimRef": {"namespace": namespace, "name": name},
                "mountOptions": ["allow-delete", "allow-overwrite", "allow-other"],
                "csi": {"driver": DRIVERS["s3"], "volumeHandle": volume, "volumeAttributes": {"bucketName": bucket}},
            },
            "PersistentVolumeClaim": {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": volume},
        }
        places = ({"name": volume}, {"name": name, "namespace": namespace})
        for (kind, spec), place in zip(specs.items(), places, strict=True):
            manifest = {
                "apiVersion": "v1",
                "kind": kind,
                "metadata": {**place, "labels": labels},
                "spec": common | spec,
            }
            found.append(names.resource_for(f"{settings.query.task.name}/{bucket}", manifest, settings.context))
    return found
