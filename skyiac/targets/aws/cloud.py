"""AWS as a `Cloud`, and its target."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

from skyiac.catalog.offering import Offering
from skyiac.graph import Resource
from skyiac.targets.api.placement import CapacityFailure, Placement, PlacementQuery
from skyiac.targets.aws import capabilities, delegation, leftovers, live, lookups
from skyiac.targets.aws.api import HOW_TO_LOG_IN, identity
from skyiac.targets.aws.compile import WATCHDOG, compile_task, why_no_stop
from skyiac.targets.aws.disks import priced
from skyiac.targets.aws.leftovers import delete_policy
from skyiac.targets.aws.names import INSTANCE, POLICY
from skyiac.targets.aws.today import today
from skyiac.targets.aws.volumes import find
from skyiac.targets.vm.cloud import Cloud, Disk, FoundDisk
from skyiac.targets.vm.target import CloudTarget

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


class Aws(Cloud):
    name = "aws"
    node_types: tuple[str, ...] = (INSTANCE,)
    store = "s3"
    default_types: tuple[str, ...] = ("[mrc]6i.*", "[mrc]6id.*", "[mrc]7i.*")
    smallest_volume_gb = 1
    lookups: object = lookups
    has_zones = has_firewall = can_stop = has_identity = True
    peer_network = "private"
    watchdog = WATCHDOG
    outcomes = live

    check = staticmethod(capabilities.check)
    today = staticmethod(today)
    compile = staticmethod(compile_task)
    plan_identity = staticmethod(delegation.plan_identity)
    instances = staticmethod(live.instances)
    power = staticmethod(live.power)
    exists = staticmethod(leftovers.exists)
    delete = staticmethod(leftovers.delete)

    def missing_login(self) -> str | None:
        files = (os.environ.get(variable) or os.path.expanduser(path) for variable, path in _LOGIN_FILES.items())
        return None if any(map(os.environ.get, _LOGIN_VARIABLES)) or any(map(os.path.isfile, files)) else HOW_TO_LOG_IN

    def log_in(self, settings: Mapping[str, Any]) -> str:
        return str(identity()["Arn"])

    def region_of(self, zone: str) -> str | None:
        return zone[:-1] if re.fullmatch(r"[a-z-]+-\d[a-z]", zone) else None

    def caveat(self, query: PlacementQuery, machine: Offering, *, is_reserved: bool) -> str | None:
        needs_grid = machine.instance_type.startswith(("g6f.", "gr6f.")) and not query.request.fields.image_id
        advice = "Name an image with it in image_id, or ask for a whole GPU."
        return f"needs NVIDIA's GRID driver, which the default image lacks. {advice}" if needs_grid else None

    def disk(self, instance_type: str, gigabytes: int, tier: str) -> Disk:
        return priced(gigabytes, tier)

    def find_disk(self, name: str, regions: Collection[str], settings: Mapping[str, Any]) -> list[FoundDisk]:
        return find(name, regions)

    def why_no_stop(self, placement: Placement, settings: Mapping[str, Any]) -> str | None:
        return why_no_stop(placement)

    def refusal(self, error_text: str) -> CapacityFailure | None:
        found = re.search(rf"\b({'|'.join(_REFUSALS)}):", error_text)
        # `Unsupported` also stands for requests that no zone would take.
        if not found or (found[1] == "Unsupported" and "Availability Zone" not in error_text):
            return None
        scope, reason = _REFUSALS[found[1]]
        return CapacityFailure(scope, f"{reason} ({found[1]})")

    def remove_shared(self, resources: Sequence[Resource]) -> list[str]:
        if not (policy := next((one for one in resources if one.type == POLICY), None)):
            return []
        return delete_policy(policy)

    def name_of(self, node: Resource) -> str:
        return str(node.inputs["tags"]["Name"])


class AwsTarget(CloudTarget):
    cloud = Aws()
