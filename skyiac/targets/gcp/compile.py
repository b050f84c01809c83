"""Compiles a task for GCP: its VMs or TPUs, and the firewall rules, service account and bucket that they need."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyiac.graph import Key, Resource, ref
from skyiac.names import digest
from skyiac.targets.api.placement import Placement
from skyiac.targets.gcp import machines, names
from skyiac.targets.gcp.cloud_logging import WRITER as LOG_WRITER
from skyiac.targets.gcp.storage import READER, WRITER
from skyiac.targets.gcp.validate import IMAGE
from skyiac.targets.vm.cloud import Compiled, LookupCache, Watchdog
from skyiac.targets.vm.compile import (
    access,
    boot_script,
    checked_image,
    default_image_note,
    disk_inputs,
    node_tags,
    takes_the_gpu_image,
)
from skyiac.targets.vm.names import KEY, NOT_LOOKED_UP, cluster_name
from skyiac.targets.vm.request import ANYWHERE, InstanceRequest

_UBUNTU = "projects/ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-{}"
_WITH_NVIDIA = "projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580"
"""This image is on Ubuntu 22.04, since the one on 24.04 is reported to lack Docker."""
_MOST_SOURCE_TAGS = 30
"""GCP's limit for one firewall rule."""
_USER = "gcpuser"
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]

WATCHDOG = Watchdog(Path(__file__).with_name("on_node") / "platform_api.py", is_compacted=True)


def why_no_stop(placement: Placement, settings: Mapping[str, Any]) -> str | None:
    if placement.instance_type == names.TPU_MACHINE:
        return "spot TPUs and pod slices cannot be stopped" if placement.hosts > 1 or placement.spot else None
    return "DWS machines cannot be stopped" if settings.get("managed_instance_group") else None


def compile_task(request: InstanceRequest, placement: Placement, lookup: LookupCache) -> Compiled:
    return _Compiler(request, placement, lookup).run()


class _Compiler:
    def __init__(self, request: InstanceRequest, placement: Placement, lookup: LookupCache) -> None:
        self._request, self._placement, self._lookup, self._settings = request, placement, lookup, request.settings
        self._type, self._is_tpu = placement.instance_type or "", placement.instance_type == names.TPU_MACHINE
        self._dws = None if self._is_tpu else request.settings.get("managed_instance_group")
        self._has_address = not request.is_private or bool(request.settings.get("force_enable_external_ips"))
        named = request.settings.get("project_id")
        self._project = self._lookup("project", named, otherwise=named or NOT_LOOKED_UP)
        self._bucket = f"skyiac-{digest([request.cluster, self._project, placement.region])[:24]}"
        self._resources: list[Resource] = []
        self._notes: dict[str, str] = {}

    def run(self) -> Compiled:
        request, placement = self._request, self._placement
        facts = {"project": self._project, "bucket": self._bucket, "isTpu": self._is_tpu}
        facts |= disk_inputs(
            request, {disk.name: {"device": f"/dev/disk/by-id/google-{disk.name}"} for disk in request.disks}
        )
        facts["whyNoStop"] = why_no_stop(placement, self._settings) or ""
        self._resources.append(access(request, placement, user=_USER, **facts))
        vpc = self._settings.get("vpc_name", "default")
        network = self._lookup(
            "network",
            *(self._project, placement.region, vpc, self._settings.get("subnet_names", [])),
            otherwise={"network": NOT_LOOKED_UP, "subnetwork": None},
        )
        self._firewall(network["network"], vpc)
        email = self._identity()
        inputs, made_of = self._tpu(network, email) if self._is_tpu else self._vm(network, email)
        needs = tuple(resource.key for resource in self._resources)
        for rank in range(request.machines):
            self._node(
                rank, inputs, [network, self._bucket, *made_of, *(disk.name for disk in request.disks)], needs, email
            )
        return Compiled(self._resources, self._notes, self._dws["run_duration"] // 60 if self._dws else None)

    def _add(self, kind: str, inputs: dict[str, Any], *after: Key, suffix: str = "", **more: Any) -> Key:
        resource = Resource(
            type=kind,
            name=self._request.task + suffix,
            inputs=inputs,
            provider={"project": self._project, "region": self._placement.region},
            after=tuple(dict.fromkeys([self._resources[0].key, *after])),
            **{"updatable": (), **more},
        )
        self._resources.append(resource)
        return resource.key

    def _firewall(self, network: str, vpc: str) -> None:
        request = self._request
        if "/" in vpc:
            self._notes["network"] = f"{vpc}, a shared one, so the rules are made in its own project"
        common = {"network": network, "targetTags": [request.cluster]}
        common |= {"project": vpc.partition("/")[0]} if "/" in vpc else {}
        for suffix, opened in zip(("-ssh", "-ports"), request.open_ports, strict=False):
            rule = {"allows": [{"protocol": "tcp", "ports": list(opened.ports)}], "sourceRanges": list(opened.sources)}
            # The provider keeps 0.0.0.0/0 when a range should replace it, so that change makes a new rule.
            inputs = {"name": request.name(vpc, ANYWHERE in opened.sources) + suffix, **common, **rule}
            self._add(names.FIREWALL, inputs, suffix=suffix, updatable=tuple(rule))
        if request.machines * self._placement.hosts > 1:
            rule = {"allows": [{"protocol": "all"}], "sourceTags": [request.cluster]}
            self._add(names.FIREWALL, {"name": request.name(vpc) + "-peers", **common, **rule}, suffix="-peers")
        tags = [cluster_name(request.owner, task) for task in request.peers or ()]
        for number, start in enumerate(range(0, len(tags), _MOST_SOURCE_TAGS)):
            rule = {
                "allows": [{"protocol": "tcp", "ports": list(request.ports)}],
                "sourceTags": tags[start : start + _MOST_SOURCE_TAGS],
            }
            suffix = f"-stack{number}"
            inputs = {"name": request.name(vpc) + suffix, **common, **rule}
            self._add(names.FIREWALL, inputs, suffix=suffix, updatable=tuple(rule))

    def _identity(self) -> str:
        """Lets nodes add to their own bucket, use the task's buckets and delete themselves, and nothing else."""
        request, account = self._request, []
        if email := request.identity:
            self._notes["runs as"] = f"your service account {email}"
        else:
            account_id = f"skyiac-{digest(request.cluster)[:20]}"
            email = names.email_of(account_id, self._project)
            account.append(self._add(names.ACCOUNT, {"accountId": account_id, "displayName": request.cluster}))
        bucket = {
            "name": self._bucket,
            "location": (self._placement.region or "").upper(),
            "forceDestroy": True,
            "uniformBucketLevelAccess": True,
            "publicAccessPrevention": "enforced",
            "softDeletePolicy": {"retentionDurationSeconds": 0},  # or it would bill for a week after `destroy`
            "labels": request.tags,
        }
        made, member = self._add(names.BUCKET, bucket, updatable=("labels",)), f"serviceAccount:{email}"
        writer = {"bucket": self._bucket, "role": "roles/storage.objectCreator", "member": member}
        self._add(names.BUCKET_MEMBER, writer, made, *account)
        self._grant_buckets(member, account)
        if request.log_store is not None and account:
            inputs, suffix = _log_membership(request.log_store, self._project, member)
            self._add(names.PROJECT_MEMBER, inputs, *account, suffix=suffix)
        if self._is_tpu and request.identity:
            self._notes["runs as"] += ", which needs roles/tpu.admin for autostop and max_duration to work"
        elif self._is_tpu:
            self._notes["runs as"] = (
                "an account with roles/tpu.admin on the project, as GCP grants no less for autostop"
            )
            admin = {"project": self._project, "role": "roles/tpu.admin", "member": member}
            self._add(names.PROJECT_MEMBER, admin, *account)
        return email

    def _grant_buckets(self, member: str, account: list[Key]) -> None:
        """Cloud Storage grants by bucket, not by prefix."""
        wanted: dict[str, bool] = {}
        for path, writes in self._request.grants.items():
            wanted[path.partition("/")[0]] = writes or wanted.get(path.partition("/")[0], False)
        for bucket, writes in wanted.items():
            if self._lookup("may_grant", bucket, otherwise=True):
                grant = {"bucket": bucket, "role": WRITER if writes else READER, "member": member}
                self._add(names.BUCKET_MEMBER, grant, *account, suffix=f"/{bucket}")
            else:
                self._notes["access"] = f"none is given to gs://{bucket}, as you may not: it must be open to the nodes"

    def _node(
        self, rank: int, common: dict[str, Any], made_of: list[object], needs: tuple[Key, ...], email: str
    ) -> None:
        request, placement = self._request, self._placement
        name, place = f"{request.cluster}-{rank}", {"name": f"{request.cluster}-{rank}", "zone": placement.zone}
        path = "projects/{}/locations/{}/nodes/{}" if self._is_tpu else "projects/{}/zones/{}/instances/{}"
        facts = {"bucket": self._bucket, "spot": placement.spot, "tpu": self._is_tpu}
        facts["path"] = path.format(self._project, placement.zone, name)
        metadata = {
            "ssh-keys": ref(KEY, prefix=f"{_USER}:"),
            "enable-oslogin": "FALSE",
            "startup-script": boot_script(
                request, WATCHDOG, can_stop=not why_no_stop(placement, self._settings), **facts
            ),
        }
        labels = node_tags(request, placement, rank, *made_of)
        node = self._add(
            names.TPU if self._is_tpu else names.INSTANCE,
            {**place, **common, "tags": [request.cluster], "metadata": metadata, "labels": labels},
            *needs,
            suffix=f"-{rank}",
            updatable=("labels",),
        )
        if not self._is_tpu:
            own = {"instanceName": name, "zone": placement.zone, "role": "roles/compute.instanceAdmin"}
            self._add(names.INSTANCE_MEMBER, own | {"member": f"serviceAccount:{email}"}, node, suffix=f"-{rank}")

    def _tpu(self, network: dict[str, Any], email: str) -> tuple[dict[str, Any], list[object]]:
        [name] = self._placement.accelerators or {}
        runtime = self._notes["image"] = self._request.tpu_runtime or machines.tpu_runtime(name)
        inputs = {
            "acceleratorType": name.removeprefix("tpu-"),
            "runtimeVersion": runtime,
            "networkConfig": {**_given(network), "enableExternalIps": self._has_address},
            "serviceAccount": {"email": email, "scopes": _SCOPES},
            **({"schedulingConfig": {"spot": True}} if self._placement.spot else {}),
        }
        return inputs, [runtime, self._has_address]

    def _vm(self, network: dict[str, Any], email: str) -> tuple[dict[str, Any], list[object]]:
        request, settings, image = self._request, self._settings, self._image()
        disk = machines.disk(self._type, request.disk_gb, request.disk_tier)
        self._notes["disk"] = f"{disk.gigabytes} GB {disk.kind}"
        is_fast = request.fast_network or bool(settings.get("enable_gpu_direct"))
        has_gvnic = is_fast or settings.get("enable_gvnic") or machines.needs_gvnic(self._type)
        interface = _given({**network, "nicType": "GVNIC" if has_gvnic else None})
        inputs = {
            "machineType": self._type,
            "bootDisk": {"initializeParams": {"image": image, "size": disk.gigabytes, "type": disk.kind}},
            "networkInterfaces": [interface | ({"accessConfigs": [{}]} if self._has_address else {})],
            "serviceAccount": {"email": email, "scopes": _SCOPES},
        }
        if self._type.startswith("n1-") and (gpus := self._placement.gpus):
            inputs["guestAccelerators"] = [{"type": machines.ATTACHED_GPUS[name], "count": gpus[name]} for name in gpus]
        if request.disks:
            sources = (ref((names.DISK, disk.resource_name)) if disk.is_own else disk.id for disk in request.disks)
            inputs["attachedDisks"] = [
                {"source": source, "deviceName": disk.name} for source, disk in zip(sources, request.disks, strict=True)
            ]
        wants_compact = is_fast or bool(settings.get("placement_policy"))
        cannot = self._dws or request.reservation or self._type.startswith(("e2-", "n1-", "t2"))
        if wants_compact and cannot:
            self._notes["network"] = "no compact placement, which DWS, reservations, e2, n1 and t2 do not take"
        if is_compact := wants_compact and not cannot:
            policy = {"name": request.name(self._placement.zone), "groupPlacementPolicy": {"collocation": "COLLOCATED"}}
            inputs["resourcePolicies"] = ref(self._add(names.PLACEMENT_POLICY, policy))
            self._notes["network"] = "compact placement, gVNIC" if has_gvnic else "compact placement"
        inputs |= self._scheduling(cannot_migrate=is_compact or bool(self._placement.gpus))
        dws_seconds = self._dws["run_duration"] if self._dws else None
        return inputs, [image, bool(has_gvnic), self._has_address, is_compact, dws_seconds, request.reservation]

    def _image(self) -> str:
        request, placement = self._request, self._placement
        if own := IMAGE.fullmatch(request.image_in(placement.region or "") or ""):
            wanted, note = own[1], "your own"
        elif takes_the_gpu_image(placement):
            wanted, note = _WITH_NVIDIA, "Ubuntu 22.04 with NVIDIA's driver"
        else:
            wanted, note = _UBUNTU.format(request.arch.replace("x86_64", "amd64")), default_image_note(placement)
        unknown = {"id": NOT_LOOKED_UP if "/family/" in wanted else wanted, "gigabytes": 0, "arch": request.arch}
        image = self._lookup("image", wanted, otherwise=unknown)
        self._notes["image"] = checked_image(image, request, note)
        return str(image["id"])

    def _scheduling(self, *, cannot_migrate: bool) -> dict[str, Any]:
        # A machine that was taken back and only stopped would bill for its disk.
        goes = {"onHostMaintenance": "TERMINATE", "automaticRestart": False, "instanceTerminationAction": "DELETE"}
        if self._dws:
            seconds = self._dws["run_duration"]
            self._notes["dws"] = f"flex-start, deleted by GCP after {seconds / 3600:.3g} h; DWS prices may be lower"
            scheduling = {**goes, "provisioningModel": "FLEX_START", "maxRunDuration": {"seconds": seconds}}
            return {"scheduling": scheduling, "reservationAffinity": {"type": "NO_RESERVATION"}}
        if self._placement.spot:
            return {"scheduling": {**goes, "provisioningModel": "SPOT", "preemptible": True}}
        inputs: dict[str, Any] = {"scheduling": {"onHostMaintenance": "TERMINATE"}} if cannot_migrate else {}
        if (name := self._request.reservation) is not None:
            self._notes["reserved"] = name or "one that is open to any matching machine"
        if name:
            specific = {"key": "compute.googleapis.com/reservation-name", "values": [name]}
            inputs["reservationAffinity"] = {"type": "SPECIFIC_RESERVATION", "specificReservation": specific}
        return inputs


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _log_membership(settings: dict[str, Any], own_project: str, member: str) -> tuple[dict[str, str], str]:
    """Returns the inputs of the grant to write logs, and a suffix for its name that differs by project."""
    named = settings.get("project_id")
    suffix = f"+logs-{digest(named)[:6]}" if named else "+logs"
    return {"project": named or own_project, "role": LOG_WRITER, "member": member}, suffix
