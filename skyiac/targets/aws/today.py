"""What the account knows and the catalog does not: its regions and zones, spot prices, and reservations."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

from skyiac.catalog.offering import Offering
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.aws.api import Api, RefusedError, filters, home_region
from skyiac.targets.vm.cloud import LiveAvailability, Reservation
from skyiac.targets.vm.order import settings_of

_TYPES_ASKED_ABOUT = 12


def today(query: PlacementQuery, machines: Sequence[Offering]) -> LiveAvailability:
    settings, enabled, location = settings_of(query, "aws"), _enabled_regions(), query.request.location
    regions = sorted({one.region for one in machines if enabled is None or one.region in enabled})
    spot_prices: dict[tuple[str, str], float] = {}
    reservations = []
    with ThreadPoolExecutor(16) as pool:
        if query.request.fields.use_spot:
            by_price = sorted(machines, key=lambda one: one.spot_hourly_usd or one.hourly_usd or math.inf)
            types = tuple(dict.fromkeys(one.instance_type for one in by_price))[:_TYPES_ASKED_ABOUT]
            for prices in pool.map(_spot_prices, regions, [types] * len(regions)):
                spot_prices |= prices
        elif settings.get("prioritize_reservations") or settings.get("specific_reservations"):
            named, any_open = settings.get("specific_reservations", ()), settings.get("prioritize_reservations")
            found = (pair for some in pool.map(_reservations, regions) for pair in some)
            reservations = [one for one, is_open in found if one.id in named or (any_open and is_open)]
    zone_ids = _zone_ids(regions[0]) if location.zone and regions else {}
    return LiveAvailability(enabled, zone_ids, spot_prices, reservations)


@cache
def _enabled_regions() -> frozenset[str] | None:
    with suppress(RefusedError):  # not everyone may ask
        return frozenset(one["RegionName"] for one in Api(home_region()).call("ec2", "describe_regions")["Regions"])
    return None


@cache
def _zone_ids(region: str) -> dict[str, str]:
    zones = Api(region).call("ec2", "describe_availability_zones")["AvailabilityZones"]
    return {zone["ZoneName"]: zone["ZoneId"] for zone in zones}


@cache
def _spot_prices(region: str, types: tuple[str, ...]) -> dict[tuple[str, str], float]:
    """The catalog's stand where a policy keeps the user out of a region."""
    with suppress(RefusedError):
        asked = {"InstanceTypes": types, "ProductDescriptions": ["Linux/UNIX"], "StartTime": time.time()}
        history = Api(region).every("ec2", "describe_spot_price_history", "SpotPriceHistory", **asked)
        return {
            (one["InstanceType"], _zone_ids(region).get(one["AvailabilityZone"], "")): float(one["SpotPrice"])
            for one in sorted(history, key=lambda one: one["Timestamp"])
        }
    return {}


@cache
def _reservations(region: str) -> list[tuple[Reservation, bool]]:
    """With whether each takes any instance that matches it."""
    listed = []
    with suppress(RefusedError):  # a policy may keep the user out of a region
        active = filters(state="active")
        listed = Api(region).every("ec2", "describe_capacity_reservations", "CapacityReservations", Filters=active)
    return [
        (
            Reservation(
                id=one["CapacityReservationId"],
                instance_type=one["InstanceType"],
                zone=one.get("AvailabilityZoneId") or _zone_ids(region)[one["AvailabilityZone"]],
                free=one["AvailableInstanceCount"],
                is_block=one.get("ReservationType") == "capacity-block",
            ),
            one.get("InstanceMatchCriteria") == "open",
        )
        for one in listed
    ]
