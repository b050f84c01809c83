"""The clouds' accelerators and prices, and `catalog refresh`."""

from collections.abc import Sequence
from contextlib import closing

from skyiac.catalog.accelerators import maker
from skyiac.catalog.database import open_catalog
from skyiac.catalog.offering import Offering, Source
from skyiac.catalog.snapshot import priced_clouds
from skyiac.errors import SkyiacError, did_you_mean
from skyiac.events import Emit, Progress, Warned, ignore
from skyiac.plugins import PluginError
from skyiac.record import Record
from skyiac.spec.accelerators import Accelerator
from skyiac.spec.location import Location

CLOUDS = priced_clouds()


class Priced(Record):
    """One kind of machine, in the region where it costs least."""

    infra: str
    accelerator: str
    count: int | float
    accelerator_memory_gb: int | None
    instance_type: str
    cpus: float | None
    memory_gb: float | None
    region: str
    hourly_usd: float | None
    """For the whole machine, without disks. None is unknown."""
    is_estimate: bool
    spot_region: str | None
    spot_hourly_usd: float | None


class RefreshReport(Record):
    format_version: int = 1
    sources: list[Source]
    """Of the clouds that were refreshed."""
    errors: list[str]
    """Each of these clouds keeps the catalog that it had."""


def refresh_catalog(
    clouds: Sequence[str] = CLOUDS, *, url: str | None = None, force: bool = False, emit: Emit = ignore
) -> RefreshReport:
    """`url` is that of a folder with CLOUD/vms.csv in it. `force` takes a list that is much shorter than the last."""
    from skyiac.catalog.refresh import addresses, refresh

    for cloud in (cloud for cloud in clouds if cloud not in CLOUDS):
        advice = did_you_mean(cloud, CLOUDS) or f" There is for {' and '.join(CLOUDS)}."
        raise SkyiacError(f"There is no catalog for '{cloud}'.{advice}")
    bases, sources, errors = addresses(url), [], []
    for cloud in clouds:
        try:
            source, rows, warnings = refresh(cloud, bases, force=force)
        except SkyiacError as error:
            errors.append(str(error))
            continue
        sources.append(source)
        emit(Progress(f"{rows:,} rows from {source.origin}", cloud))
        for warning in warnings:
            emit(Warned(warning))
    return RefreshReport(sources=sources, errors=errors)


def offerings_at(location: Location) -> tuple[list[Offering], list[Source]]:
    """Those with accelerators. A location that names no cloud stands for each that has its region."""
    found, sources, regions = [], [], []
    for cloud in [location.cloud] if location.cloud else CLOUDS:
        try:
            catalog = open_catalog(cloud)
        except PluginError:
            if location.cloud:
                raise
            continue  # `check` reports a broken plugin
        with closing(catalog):
            found += catalog.with_accelerators(location.region)
            regions += catalog.regions() if location.region else []
            sources.append(catalog.source)
    if location.region and location.region not in regions:
        advice = did_you_mean(location.region, regions)
        more = " `skyiac catalog refresh` brings all regions." if any(one.is_bundled for one in sources) else ""
        raise SkyiacError(f"The catalog has no region '{location.region}'.{advice}{more}")
    if location.zone:
        zones = {zone for one in found for zone in one.zones.split()}
        if location.zone not in zones:
            others = ", ".join(sorted(zones)) or "no zone there"
            raise SkyiacError(f"The catalog has no accelerators in '{location.zone}'. It has in {others}.")
        found = [one for one in found if location.zone in one.zones.split()]
    return found, sources


def meets(name: str, memory_gb: int | None, wanted: Accelerator) -> bool:
    return name.lower() == wanted.name.lower() or (memory_gb is not None and wanted.fits_memory(maker(name), memory_gb))


def cheapest_of_each(offerings: Sequence[Offering]) -> list[Priced]:
    """Cheapest first, then those whose price is unknown. A tie goes to a known price, then to the first region."""
    kinds: dict[tuple[str, str, str | None, float], list[Offering]] = {}
    for one in offerings:
        kinds.setdefault((one.cloud, one.instance_type, one.accelerator, one.accelerator_count), []).append(one)
    return sorted(
        map(_priced, kinds.values()), key=lambda one: (one.hourly_usd is None, one.hourly_usd or 0, one.instance_type)
    )


def _priced(places: Sequence[Offering]) -> Priced:
    best = min(places, key=lambda one: (one.hourly_usd is None, one.hourly_usd or 0, one.is_estimate, one.region))
    spot = min(
        (one for one in places if one.spot_hourly_usd), key=lambda one: (one.spot_hourly_usd, one.region), default=None
    )
    count = best.accelerator_count
    return Priced(
        infra=best.cloud,
        accelerator=best.accelerator or "",
        count=int(count) if count.is_integer() else count,
        accelerator_memory_gb=best.accelerator_memory_gb,
        instance_type=best.instance_type,
        cpus=best.cpus,
        memory_gb=best.memory_gb,
        region=best.region,
        hourly_usd=best.hourly_usd,
        is_estimate=best.is_estimate,
        spot_region=spot.region if spot else None,
        spot_hourly_usd=spot.spot_hourly_usd if spot else None,
    )
