"""Persistent disks."""

from skyiac.graph import Resource
from skyiac.storage.model import StorageSpec, StorageStatus
from skyiac.targets.api.storage import Purpose
from skyiac.targets.gcp import api, lookups, machines, names
from skyiac.targets.gcp.buckets import provider_for
from skyiac.targets.vm.cloud import FoundDisk
from skyiac.targets.vm.names import data_tags


def find(name: str, named_project: str | None) -> list[FoundDisk]:
    project = lookups.project(named_project)
    pages = api.pages("COMPUTE", f"projects/{project}/aggregated/disks", filter=f'name = "{name}"')
    listed = [one for page in pages for zone in page.get("items", {}).values() for one in zone.get("disks", ())]
    zones = [one["zone"].rpartition("/")[2] for one in listed if "zone" in one and one["name"] == name]
    return [FoundDisk(f"projects/{project}/zones/{zone}/disks/{name}", zone) for zone in zones]


class Disks:
    def compile(self, data: StorageSpec, purpose: Purpose) -> list[Resource]:
        disk = machines.disk(purpose.placement.instance_type or "", data.gigabytes or 0, data.tier or "medium")
        inputs = {
            "name": data.name,
            "zone": purpose.placement.zone,
            "type": disk.kind,
            "size": disk.gigabytes,
            "labels": data_tags(data, purpose.owner),
        }
        provider = provider_for(purpose)
        return [
            Resource(type=names.DISK, name=data.resource_name, inputs=inputs, provider=provider, updatable=("size",))
        ]

    def holding(self, resource: Resource) -> StorageStatus:
        inputs, zone = resource.inputs, resource.inputs["zone"].rpartition("/")[2]
        return StorageStatus(
            kind="volume",
            store="gcp",
            name=inputs["name"],
            location=f"gcp/{zone[:-2]}/{zone}",
            persistent=True,
            place=zone,
            gigabytes=inputs["size"],
            monthly_usd=round(inputs["size"] * machines.DOLLARS_A_GB_MONTH[inputs["type"].rpartition("/")[2]], 2),
        )

    def grown(self, resource: Resource, gigabytes: int) -> Resource:
        return resource.model_copy(update={"inputs": resource.inputs | {"size": gigabytes}, "updatable": ("size",)})

    def exists(self, resource: Resource) -> bool:
        return api.call("COMPUTE", "GET", getattr(resource, "id", "")) is not None

    def bytes_in(self, resource: Resource) -> tuple[int, bool] | None:
        return None
