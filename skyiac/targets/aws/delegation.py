"""Lets a controller make the roles of its stack's tasks, and no role that can do more than they may."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.names import CONTROLLER
from skyiac.targets.api.identity import ControllerIdentity, IdentityRequest
from skyiac.targets.api.placement import PinnedPlacement
from skyiac.targets.api.target import ElasticCapacity
from skyiac.targets.aws import lookups, names, policies
from skyiac.targets.aws.boundary import boundary
from skyiac.targets.aws.controller_scope import ControllerScope
from skyiac.targets.vm.finder import LookupCache
from skyiac.targets.vm.names import NOT_LOOKED_UP, access_type
from skyiac.targets.vm.order import InstanceRequest

_LONGEST_POLICIES = 10240
_OWN_KEYS = ("is_bounded", "earlier_bucket", "mandate")


def plan_identity(request: IdentityRequest, capacity: ElasticCapacity) -> ControllerIdentity:
    pins = {name: pin for name, pin in request.pins.items() if _is_here(pin)}
    own = pins.pop(CONTROLLER, None)
    is_planned = own is not None and not own.instance_request.get("identity")
    for name, pin in pins.items():
        pins[name] = _bounded(pin, request.existing.get(name, ()), capacity, request, has_controller=is_planned)
    everyone = [*pins.values(), *filter(_is_here, request.excluded)]
    resources = [*(one for pin in everyone for one in pin.resources), *chain(*request.existing.values())]
    role = next(filter(_has_a_boundary, resources), None)
    if not (role or is_planned):
        return ControllerIdentity(pins)
    orders = [InstanceRequest.of(one) for pin in everyone for one in (pin, *pin.fallbacks) if _is_here(one)]
    shared = [boundary(request.owner, role, orders, request.at_work)] if role else []
    if own and is_planned and everyone:
        scope = {"mandate": _scope(request, everyone, orders, resources).model_dump(mode="json")}
        pins[CONTROLLER] = own = _with(own, scope, scope, capacity, request)
        if sum(len(one.inputs["policy"]) for one in own.resources if one.type == names.ROLE_POLICY) > _LONGEST_POLICIES:
            raise SkyiacError(
                "one role's policies cannot name all that the tasks use. Each task that had its nodes before there "
                "was a controller takes up room, until it is destroyed."
            )
    return ControllerIdentity(pins, shared)


def _is_here(pin: PinnedPlacement) -> bool:
    return pin.placement.infra == "aws"


def _bounded(
    pin: PinnedPlacement,
    standing: Sequence[Resource],
    capacity: ElasticCapacity,
    request: IdentityRequest,
    *,
    has_controller: bool,
) -> PinnedPlacement:
    """Nodes know their bucket and their profile by name. So those stay, whether the controller comes or goes."""
    access = next((one.inputs for one in standing if one.type == access_type("aws")), {})
    bucket = access["bucket"] if access.get("region") == pin.placement.region else ""
    has_prefix = bucket.startswith(policies.bucket_prefix(request.owner))
    if not (has_controller or has_prefix or any(map(_has_a_boundary, standing))):
        return _with(pin, {}, {}, capacity, request) if pin.instance_request.get("is_bounded") else pin
    earlier = {"earlier_bucket": bucket} if bucket and not has_prefix else {}
    return _with(pin, {"is_bounded": True, **earlier}, {"is_bounded": True}, capacity, request)


def _has_a_boundary(resource: Resource) -> bool:
    return bool(resource.inputs.get("permissionsBoundary"))


def _with(
    pin: PinnedPlacement,
    facts: dict[str, Any],
    of_fallbacks: dict[str, Any],
    capacity: ElasticCapacity,
    request: IdentityRequest,
) -> PinnedPlacement:
    def told(one: PinnedPlacement, some: dict[str, Any]) -> PinnedPlacement:
        rest = {key: value for key, value in one.instance_request.items() if key not in _OWN_KEYS}
        return one.model_copy(update={"instance_request": rest | some}) if _is_here(one) else one

    new = told(pin, facts).model_copy(update={"fallbacks": tuple(told(one, of_fallbacks) for one in pin.fallbacks)})
    if new.instance_request == pin.instance_request:
        return new
    return capacity.resolve(new, pin.found, offline=request.offline or bool(pin.missing_login))


def _named(resources: Iterable[Resource], kind: str, key: str) -> list[str]:
    return [one.inputs[key] for one in resources if one.type == kind]


def _scope(
    request: IdentityRequest,
    pins: Sequence[PinnedPlacement],
    orders: Sequence[InstanceRequest],
    resources: Sequence[Resource],
) -> ControllerScope:
    places = [one.placement for pin in pins for one in (pin, *pin.fallbacks) if _is_here(one)]
    mounts = [one for order in orders for one in order.mounts]
    scratch = {one.data.name for one in mounts if one.data and one.data.goes_with}
    roles, buckets = _named(resources, names.ROLE, "name"), _named(resources, names.BUCKET, "bucket")
    listed: dict[str, Iterable[str | None]] = {
        "regions": (one.region for one in places),
        "instance_types": (one.instance_type for one in places),
        "images": (image for one in orders for image in one.images.values()),
        "reservations": (one.reservation for one in orders),
        "users_profiles": (one.identity for one in orders),
        "users_roles": map(_users_role, pins),
        "users_volumes": (disk.id for one in orders for disk in one.disks if not disk.is_own),
        "earlier_roles": (one for one in roles if not one.startswith(policies.role_prefix(request.owner))),
        "earlier_buckets": (one for one in buckets if not one.startswith(policies.bucket_prefix(request.owner))),
        "data_buckets": _named(request.data, names.BUCKET, "bucket"),
        "kept_volumes": {one.inputs["tags"]["Name"] for one in request.data if one.type == names.VOLUME} - scratch,
        "uploads": (one.remote.path for one in mounts if one.has_uploads and one.remote and not one.remote.keys),
    }
    facts = {
        "has_spot": any(one.spot for one in places),
        "has_users_groups": any(one.settings.get("security_group_name") for one in orders),
        "state": request.state,
    }
    return ControllerScope.model_validate(
        facts | {key: sorted(set(filter(None, some))) for key, some in listed.items()}
    )


def _users_role(pin: PinnedPlacement) -> str | None:
    if not (profile := pin.instance_request.get("identity")):
        return None
    return str(
        LookupCache("aws", lookups, pin.found, offline=True)(
            "role_of", pin.placement.region, profile, otherwise=NOT_LOOKED_UP
        )
    )
