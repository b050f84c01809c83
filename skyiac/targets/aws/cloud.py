"""AWS as a `Cloud`. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, Literal

from skyiac.targets.api.target import CapacityFailure
from skyiac.targets.aws.names import INSTANCE, POLICY

if TYPE_CHECKING:
    from skyiac.catalog.offering import Offering
    from skyiac.graph import Resource
    from skyiac.spec.tree import Findings
    from skyiac.targets.api.identity import ControllerIdentity, IdentityRequest
    from skyiac.targets.api.target import ElasticCapacity, Placement, PlacementQuery
    from skyiac.targets.vm.cloud import Access, Compiled, Disk, FoundDisk, Instance, LiveAvailability
    from skyiac.targets.vm.finder import LookupCache
    from skyiac.targets.vm.order import InstanceRequest

HOW_TO_LOG_IN = (
    "There are no AWS credentials. Run `aws configure` or `aws sso login`, or set AWS_PROFILE, or "
    "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
)
_LOGIN_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
)
_LOGIN_FILES = {"AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials", "AWS_CONFIG_FILE": "~/.aws/config"}
_REFUSALS: dict[str, tuple[Literal["zone", "region"], str]] = {
    "InsufficientInstanceCapacity": ("zone", "no capacity"),
    "InsufficientHostCapacity": ("zone", "no capacity"),
    "UnfulfillableCapacity": ("zone", "no capacity"),
    "SpotMaxPriceTooLow": ("zone", "no spot capacity"),
    "ReservationCapacityExceeded": ("zone", "the reservation is full"),
    "InsufficientFreeAddressesInSubnet": ("zone", "the subnet is full"),
    "Unsupported": ("zone", "the zone does not have this machine"),
    "VcpuLimitExceeded": ("region", "over the quota of on-demand vCPUs"),
    "InstanceLimitExceeded": ("region", "over the quota of instances"),
    "MaxSpotInstanceCountExceeded": ("region", "over the quota of spot vCPUs"),
}


def why_no_stop(placement: Placement) -> str | None:
    return "spot machines on AWS cannot be stopped" if placement.spot else None


class Aws:
    name = "aws"
    node_types: tuple[str, ...] = (INSTANCE,)
    store = "s3"
    tags_key = "tags"
    default_types: tuple[str, ...] = ("[mrc]6i.*", "[mrc]6id.*", "[mrc]7i.*")
    filled_in: Mapping[str, Sequence[str]] = {}

    def missing_login(self) -> str | None:
        files = (os.environ.get(variable) or os.path.expanduser(path) for variable, path in _LOGIN_FILES.items())
        return None if any(map(os.environ.get, _LOGIN_VARIABLES)) or any(map(os.path.isfile, files)) else HOW_TO_LOG_IN

    def log_in(self, settings: Mapping[str, Any]) -> str:
        from skyiac.targets.aws.api import identity

        return str(identity()["Arn"])

    def check(self, query: PlacementQuery, findings: Findings) -> None:
        from skyiac.targets.aws.capabilities import check

        check(query, findings)

    def region_of(self, zone: str) -> str | None:
        return zone[:-1] if re.fullmatch(r"[a-z-]+-\d[a-z]", zone) else None

    def usual_cpus(self, machine: Offering) -> int | None:
        return None

    def caveat(self, query: PlacementQuery, machine: Offering, *, is_reserved: bool) -> str | None:
        needs_grid = machine.instance_type.startswith(("g6f.", "gr6f.")) and not query.request.fields.image_id
        advice = "Name an image with it in image_id, or ask for a whole GPU."
        return f"needs NVIDIA's GRID driver, which the default image lacks. {advice}" if needs_grid else None

    def hosts(self, machine: Offering) -> int:
        return 1

    def disk(self, instance_type: str, gigabytes: int, tier: str) -> Disk:
        from skyiac.targets.aws.disks import priced

        return priced(gigabytes, tier)

    def find_disk(self, name: str, regions: Collection[str], settings: Mapping[str, Any]) -> list[FoundDisk]:
        from skyiac.targets.aws.volumes import find

        return find(name, regions)

    def today(self, query: PlacementQuery, machines: Sequence[Offering]) -> LiveAvailability:
        from skyiac.targets.aws.today import today

        return today(query, machines)

    def compile(self, order: InstanceRequest, placement: Placement, find: LookupCache) -> Compiled:
        from skyiac.targets.aws.compile import compile_task

        return compile_task(order, placement, find)

    def why_no_stop(self, placement: Placement, settings: Mapping[str, Any]) -> str | None:
        return why_no_stop(placement)

    def refusal(self, error_text: str) -> CapacityFailure | None:
        found = re.search(rf"\b({'|'.join(_REFUSALS)}):", error_text)
        # `Unsupported` also stands for requests that no zone would take.
        if not found or (found[1] == "Unsupported" and "Availability Zone" not in error_text):
            return None
        scope, reason = _REFUSALS[found[1]]
        return CapacityFailure(scope, f"{reason} ({found[1]})")

    def plan_identity(self, charge: IdentityRequest, capacity: ElasticCapacity) -> ControllerIdentity:
        from skyiac.targets.aws.delegation import plan_identity

        return plan_identity(charge, capacity)

    def remove_shared(self, resources: Sequence[Resource]) -> list[str]:
        if not (policy := next((one for one in resources if one.type == POLICY), None)):
            return []
        from skyiac.targets.aws.leftovers import delete_policy

        return delete_policy(policy)

    def instances(self, access: Access) -> list[Instance]:
        from skyiac.targets.aws.live import instances

        return instances(access)

    def id_of(self, outputs: Mapping[str, Any], resource_id: str) -> str | None:
        return resource_id

    def name_of(self, node: Resource) -> str:
        return str(node.inputs["tags"]["Name"])

    def power(self, access: Access, instances: Sequence[Instance], action: Literal["start", "stop", "delete"]) -> None:
        from skyiac.targets.aws.live import power

        power(access, instances, action)

    def exists(self, access: Access, resource: Resource) -> bool:
        from skyiac.targets.aws.leftovers import exists

        return exists(access, resource)

    def delete(self, access: Access, resource: Resource) -> None:
        from skyiac.targets.aws.leftovers import delete

        delete(access, resource)

    def objects(self, access: Access, prefix: str) -> list[str]:
        from skyiac.targets.aws.live import objects

        return objects(access, prefix)

    def download(self, access: Access, name: str, file: IO[bytes]) -> None:
        from skyiac.targets.aws.live import download

        download(access, name, file)
