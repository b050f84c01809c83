"""Why no machine fits a request, and the nearest that would."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from skyiac.catalog.accelerators import GIGABYTES, maker
from skyiac.catalog.database import Catalog
from skyiac.catalog.offering import Offering
from skyiac.errors import did_you_mean
from skyiac.names import first_few
from skyiac.spec.accelerators import Accelerator
from skyiac.spec.units import amount
from skyiac.targets.vm.cloud import Cloud
from skyiac.targets.vm.matching import Wants, fitting

REFRESH = " `skyiac catalog refresh` brings all regions and the newest machines."


def unknown_accelerator(wanted: Accelerator, catalog: Catalog) -> str:
    sizes, more = catalog.accelerators(), REFRESH * catalog.source.is_bundled
    size = next((gb for name, gb in GIGABYTES.items() if name.lower() == wanted.name.lower()), None)
    gpus = sorted((gb, name) for name, gb in sizes.items() if gb and maker(name) == "nvidia")
    if wanted.is_by_memory:
        return f"no GPU has {wanted.name}. There are {', '.join(f'{name} ({gb} GB)' for gb, name in gpus)}."
    if size and (alike := [f"{name} ({gb} GB)" for gb, name in gpus if gb >= size][:3]):
        return f"no machine has {wanted.name}. The nearest GPUs are {', '.join(alike)}."
    advice = did_you_mean(wanted.name, sizes) or f" `skyiac gpus` lists what there is.{more}"
    return f"no machine has {wanted.name}.{advice}"


def why_none(wants: Wants, catalog: Catalog, cloud: Cloud) -> tuple[str, str]:
    """The field to blame, and a message. It is the first whose removal alone would help, or else all together."""

    def distance(wanted: str | float | None, size: Callable[[Offering], float | None]) -> Callable[[Offering], float]:
        target = amount(str(wanted or 1).rpartition(":")[2]) or 1
        return lambda machine: abs(math.log((size(machine) or 1e-3) / target))

    relaxations: list[tuple[str, Wants, Callable[[Offering], float]]] = [
        ("cpus", replace(wants, cpus="0+"), distance(wants.cpus, lambda one: one.cpus)),
        ("memory", replace(wants, memory="0+"), distance(wants.memory, lambda one: one.memory_gb)),
        ("accelerators", replace(wants, count=None), distance(wants.count, lambda one: one.accelerator_count)),
        ("local_disk", replace(wants, local_disk=None), distance(wants.local_disk, lambda one: one.local_disk_gb)),
        ("infra", replace(wants, zone=None), lambda _: 0),
        ("infra", replace(wants, zone=None, region=None), lambda _: 0),
        ("instance_type", replace(wants, instance_type=None), lambda _: 0),
        ("arch", replace(wants, arch=None), lambda _: 0),
        ("accelerators" if wants.models else "cpus", Wants(models=wants.models, count=wants.count), lambda _: 0),
        ("accelerators", Wants(models=wants.models), distance(wants.count, lambda one: one.accelerator_count)),
    ]
    for field, relaxed, nearness in relaxations:
        if getattr(wants, field, True) and relaxed != wants and (found := fitting(relaxed, catalog, cloud)):
            found.sort(key=lambda one: (round(nearness(one), 6), one.hourly_usd or math.inf, one.is_estimate))
            nearest = _places(found, cloud) if field == "infra" else _machines(found)
            return field, f"no machine {_described(wants)}. {nearest}"
    return "accelerators", f"no machine {_described(wants)}."


def _described(wants: Wants) -> str:
    parts = [" or ".join(f"{model}:{wants.count:g}" for model in wants.models)] if wants.models else []
    parts += [f"{wants.cpus} CPUs"] if wants.cpus else []
    parts += [f"{wants.memory} GB of memory"] if wants.memory else []
    parts += [f"a local disk of {wants.local_disk.partition(':')[2]} GB"] if wants.local_disk else []
    parts += [f"an {wants.arch} CPU"] if wants.arch else []
    kind = f"of the type {wants.instance_type} " if wants.instance_type else ""
    place = f" in {wants.zone or wants.region}" if wants.zone or wants.region else ""
    return f"{kind}has {' and '.join(parts)}{place}" if parts else f"{kind}is offered{place}"


def _places(found: Sequence[Offering], cloud: Cloud) -> str:
    places = list(dict.fromkeys(machine.region for machine in found))
    if cloud.has_zones and len(places) == 1:
        places = sorted({zone for machine in found for zone in machine.zones.split()})
    return f"There is one in {first_few(places)}."


def _machines(found: Sequence[Offering]) -> str:
    kinds: dict[tuple[str, str | None, float], Offering] = {}
    for one in found:
        kinds.setdefault((one.instance_type, one.accelerator, one.accelerator_count), one)
    return f"Nearest: {'; '.join(map(_machine, list(kinds.values())[:3]))}."


def _machine(one: Offering) -> str:
    facts = [f"{one.accelerator}:{one.accelerator_count:g}"] if one.accelerator else []
    facts += [f"{one.cpus:g} CPUs", f"{one.memory_gb:g} GB"] if one.cpus and one.memory_gb else []
    facts += [f"${one.hourly_usd:,.2f} an hour"] if one.hourly_usd else []
    return f"{one.instance_type} ({', '.join(facts)})"
