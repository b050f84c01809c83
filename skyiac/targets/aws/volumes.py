"""EBS volumes."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

from skyiac.graph import Resource
from skyiac.storage.model import StorageSpec, StorageStatus
from skyiac.targets.api.storage import Purpose
from skyiac.targets.aws import disks, lookups, names
from skyiac.targets.aws.api import Api, filters
from skyiac.targets.aws.buckets import api_of, provider_in
from skyiac.targets.vm.cloud import FoundDisk
from skyiac.targets.vm.finder import LookupCache
from skyiac.targets.vm.names import data_tags

_ZONE = "skyiac-zone"
"""A tag with the zone's id, by which the catalog knows it."""


def find(name: str, regions: Collection[str]) -> list[FoundDisk]:
    """By its Name tag, or by its id."""
    from skyiac.targets.aws.lookups import zone_names

    def in_region(region: str) -> list[FoundDisk]:
        wanted = filters(volume_id=name) if name.startswith("vol-") else filters(name=name)
        listed = Api(region).every("ec2", "describe_volumes", "Volumes", Filters=wanted)
        usable = (one for one in listed if one["State"] not in ("deleting", "deleted"))
        return [FoundDisk(one["VolumeId"], *zone_names(region, one["AvailabilityZone"])) for one in usable]

    with ThreadPoolExecutor(16) as pool:
        return [one for some in pool.map(in_region, regions) for one in some]


class Ebs:
    def compile(self, data: StorageSpec, purpose: Purpose) -> list[Resource]:
        place, gigabytes = purpose.placement, data.gigabytes or 0
        find_out = LookupCache("aws", lookups, {}, offline=purpose.offline)
        zone, zone_id = find_out("zone_names", place.region, place.zone, otherwise=[place.zone] * 2)
        settings = disks.settings(gigabytes, data.tier or "medium")
        inputs = {
            "availabilityZone": zone,
            "size": gigabytes,
            "type": settings.pop("volumeType"),
            **settings,
            "encrypted": True,
            "tags": data_tags(data, purpose.owner) | {"Name": data.name, _ZONE: zone_id},
        }
        provider = provider_in(purpose.placement.region or "", purpose)
        return [
            Resource(type=names.VOLUME, name=data.resource_name, inputs=inputs, provider=provider, updatable=("size",))
        ]

    def holding(self, resource: Resource) -> StorageStatus:
        inputs = resource.inputs
        return StorageStatus(
            kind="volume",
            store="aws",
            name=inputs["tags"]["Name"],
            location=f"aws/{(resource.provider or {})['region']}/{inputs['availabilityZone']}",
            persistent=True,
            place=inputs["tags"][_ZONE],
            gigabytes=inputs["size"],
            monthly_usd=round(disks.monthly_usd(inputs["size"], {**inputs, "volumeType": inputs["type"]}), 2),
        )

    def grown(self, resource: Resource, gigabytes: int) -> Resource:
        return resource.model_copy(update={"inputs": resource.inputs | {"size": gigabytes}, "updatable": ("size",)})

    def exists(self, resource: Resource) -> bool:
        ids = {"VolumeIds": [getattr(resource, "id", "")], "absent": ("InvalidVolume.NotFound",)}
        return bool(api_of(resource).call("ec2", "describe_volumes", **ids).get("Volumes"))

    def bytes_in(self, resource: Resource) -> tuple[int, bool] | None:
        return None
