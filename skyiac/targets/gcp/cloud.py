"""GCP as a `Cloud`. Imports wait until they are needed, because every command comes through here."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import IO, TYPE_CHECKING, Any, Literal

from skyiac.errors import SkyiacError
from skyiac.names import CONTROLLER
from skyiac.targets.api.target import CapacityFailure
from skyiac.targets.gcp.names import INSTANCE, TPU, TPU_MACHINE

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
    "There are no GCP credentials. Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
)
_LOGIN_VARIABLES = ("GOOGLE_OAUTH_ACCESS_TOKEN", "GOOGLE_CREDENTIALS", "GOOGLE_APPLICATION_CREDENTIALS")
# The provider often passes on the message without its code.
_NO_CAPACITY = re.compile(
    r"RESOURCE_POOL_EXHAUSTED|does not have enough resources|is currently unavailable in|no more capacity in the zone"
    r"|[Ii]nsufficient capacity|STOCKOUT|[Ss]pecified reservations? .*does not have available resources"
)
_NOT_IN_THE_ZONE = re.compile(r"does not exist in zone|acceleratorTypes/[\w-]+' was not found")
_RARELY_ON_DEMAND = re.compile(r"a3-highgpu-[124]g|a3-ultragpu|a4")
_QUOTA = re.compile(r"Quota (?:limit )?'([^']+)'[^.]*exceeded(?:\.\s+Limit:? ([\d.]*\d))?|QUOTA_EXCEEDED")


def why_no_stop(placement: Placement, settings: Mapping[str, Any]) -> str | None:
    if placement.instance_type == TPU_MACHINE:
        return "spot TPUs and pod slices cannot be stopped" if placement.hosts > 1 or placement.spot else None
    return "DWS machines cannot be stopped" if settings.get("managed_instance_group") else None


class Gcp:
    name = "gcp"
    node_types: tuple[str, ...] = (INSTANCE, TPU)
    store = "gcs"
    tags_key = "labels"
    default_types: tuple[str, ...] = ("n[24]-standard-*", "n[24]-highmem-*", "n[24]-highcpu-*")
    filled_in: Mapping[str, Sequence[str]] = {
        INSTANCE: ("scratchDisks", "attachedDisks", "guestAccelerators", "resourcePolicies", "networkPerformanceConfig")
    }

    def missing_login(self) -> str | None:
        folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
        has_file = os.path.isfile(os.path.join(folder, "application_default_credentials.json"))
        return None if has_file or any(map(os.environ.get, _LOGIN_VARIABLES)) else HOW_TO_LOG_IN

    def log_in(self, settings: Mapping[str, Any]) -> str:
        from skyiac.targets.gcp.lookups import project

        return f"project {project(settings.get('project_id'))}"

    def check(self, query: PlacementQuery, findings: Findings) -> None:
        from skyiac.targets.gcp.capabilities import check

        check(query, findings)

    def region_of(self, zone: str) -> str | None:
        return None

    def usual_cpus(self, machine: Offering) -> int | None:
        from skyiac.targets.gcp.machines import usual_cpus

        is_attached = machine.instance_type.startswith("n1-")
        return usual_cpus(machine.accelerator or "", machine.accelerator_count) if is_attached else None

    def caveat(self, query: PlacementQuery, machine: Offering, *, is_reserved: bool) -> str | None:
        has_dws = query.task.config.gcp and query.task.config.gcp.managed_instance_group
        if (
            is_reserved
            or has_dws
            or query.request.fields.use_spot
            or not _RARELY_ON_DEMAND.match(machine.instance_type)
        ):
            return None
        return "is not sold on demand to most projects. Add use_spot, or DWS with config.gcp.managed_instance_group."

    def hosts(self, machine: Offering) -> int:
        from skyiac.targets.gcp.machines import tpu_hosts

        return tpu_hosts(machine.accelerator or "")

    def disk(self, instance_type: str, gigabytes: int, tier: str) -> Disk:
        from skyiac.targets.gcp.machines import disk

        return disk(instance_type, gigabytes, tier)

    def find_disk(self, name: str, regions: Collection[str], settings: Mapping[str, Any]) -> list[FoundDisk]:
        from skyiac.targets.gcp.volumes import find

        return find(name, settings.get("project_id"))

    def today(self, query: PlacementQuery, machines: Sequence[Offering]) -> LiveAvailability:
        from skyiac.targets.gcp.lookups import today

        return today(query)

    def compile(self, order: InstanceRequest, placement: Placement, find: LookupCache) -> Compiled:
        from skyiac.targets.gcp.compile import compile_task

        return compile_task(order, placement, find)

    def why_no_stop(self, placement: Placement, settings: Mapping[str, Any]) -> str | None:
        return why_no_stop(placement, settings)

    def refusal(self, error_text: str) -> CapacityFailure | None:
        if quota := _QUOTA.search(error_text):
            limit = f" of {quota[2].removesuffix('.0')}" if quota[2] else ""
            scope: Literal["cloud", "region"] = "cloud" if "ALL_REGIONS" in error_text else "region"
            return CapacityFailure(scope, f"over the quota {quota[1]}{limit}" if quota[1] else "over a quota")
        if _NOT_IN_THE_ZONE.search(error_text):
            return CapacityFailure("zone", "the zone does not have this machine")
        return CapacityFailure("zone", "no capacity") if _NO_CAPACITY.search(error_text) else None

    def plan_identity(self, charge: IdentityRequest, capacity: ElasticCapacity) -> ControllerIdentity:
        from skyiac.targets.api.identity import ControllerIdentity

        own = charge.pins.get(CONTROLLER)
        if own and own.placement.infra == self.name and not own.instance_request.get("identity"):
            raise SkyiacError(
                "a controller makes the tasks' service accounts and acts as them, and GCP cannot limit that to one "
                "stack's. It could then act as any account in the project."
            )
        return ControllerIdentity({})

    def remove_shared(self, resources: Sequence[Resource]) -> list[str]:
        return []

    def instances(self, access: Access) -> list[Instance]:
        from skyiac.targets.gcp.live import instances

        return instances(access)

    def id_of(self, outputs: Mapping[str, Any], resource_id: str) -> str | None:
        return str(outputs["instanceId"]) if outputs.get("instanceId") else None

    def name_of(self, node: Resource) -> str:
        return str(node.inputs["name"])

    def power(self, access: Access, instances: Sequence[Instance], action: Literal["start", "stop", "delete"]) -> None:
        from skyiac.targets.gcp.live import power

        power(access, instances, action)

    def exists(self, access: Access, resource: Resource) -> bool:
        from skyiac.targets.gcp.leftovers import exists

        return exists(access, resource)

    def delete(self, access: Access, resource: Resource) -> None:
        from skyiac.targets.gcp.leftovers import delete

        delete(access, resource)

    def objects(self, access: Access, prefix: str) -> list[str]:
        from skyiac.targets.gcp.live import objects

        return objects(access["bucket"], prefix)

    def download(self, access: Access, name: str, file: IO[bytes]) -> None:
        from skyiac.targets.gcp.live import download

        download(access["bucket"], name, file)
