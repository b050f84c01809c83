"""Compute Engine's on-demand list prices in three US regions, in dollars an hour.

They were taken from third-party catalogs and checked against those catalogs' totals, not against Google's own pages.
"""

from collections.abc import Iterator
from typing import Any

from skyiac.catalog.offering import Offering
from skyiac.targets.gcp import prices

DATE = "2026-12-25"

_REGIONS = {"c": "us-central1", "e": "us-east1", "w": "us-west1"}
_EVERYWHERE = "c-abcf e-bcd w-abc"

_RATES = {
    "e2": (0.02181159, 0.00292353),
    **dict.fromkeys(("n1", "n2", "a2"), (0.031611, 0.004237)),
    **dict.fromkeys(("n2d", "t2d"), (0.027502, 0.003686)),
    "t2a": (0.0249, 0.0034),
    "g2": (0.024988212, 0.002927448),
    "a3": (0.025498003, 0.00222034),
}
"""By family: the hourly price of one vCPU, and of one GiB."""

_TO_96 = (2, 4, 8, 16, 32, 48, 64, 80, 96)
_SERIES = {
    **{
        f"{family}-{kind}": (gib, _TO_96)
        for family in ("n2", "n2d")
        for kind, gib in (("standard", 4), ("highmem", 8), ("highcpu", 1))
    },
    "e2-standard": (4, (2, 4, 8, 16, 32)),
    "e2-highmem": (8, (2, 4, 8, 16)),
    "e2-highcpu": (1, (2, 4, 8, 16, 32)),
    "n1-standard": (3.75, (1, 2, 4, 8, 16, 32, 64, 96)),
    "n1-highmem": (6.5, (2, 4, 8, 16, 32, 64, 96)),
    "n1-highcpu": (0.9, (2, 4, 8, 16, 32, 64, 96)),
    "t2d-standard": (4, (1, 2, 4, 8, 16, 32, 48, 60)),
    "t2a-standard": (4, (1, 2, 4, 8, 16, 32, 48)),
    "g2-standard": (4, (4, 8, 12, 16, 24, 32, 48, 96)),
}
"""By series: the GiB for each vCPU, and the numbers of vCPUs that are sold."""
_FOR_EACH_GPU = {"a2-highgpu": (12, 85), "a2-ultragpu": (12, 170), "a3-highgpu": (26, 234)}

_GPU_ZONES = {
    "T4": "c-abcf e-cd w-ab",
    "V100": "c-abcf e-c w-ab",
    "L4": "c-abc e-bcd w-abc",
    "A100": "c-abcf e-b w-b",
    "A100-80GB": "c-ac",
    "H100": "c-abc w-ab",
}
_H200_MACHINE = 84.8069
_TPUS = {
    "v2": (4.50 / 8, (8,), "us-central1-b"),
    "v3": (8.00 / 8, (8,), "us-central1-a"),
    "v4": (3.22 / 2, (8, 16, 32, 64, 128, 256), "us-central2-b"),
    "v5p": (4.20 / 2, (8, 16, 32, 64, 128, 256), "us-east5-a"),
    "v5litepod": (1.20, (1, 4, 8, 16, 32, 64, 128, 256), "us-central1-a"),
    "v6e": (2.70, (1, 4, 8, 16, 32, 64, 128, 256), "us-central1-b"),
}
"""The rate for each unit of the name's suffix, which is a core up to v5p and a chip otherwise; the sizes; a zone."""


def _zones(written: str) -> list[str]:
    return [f"{_REGIONS[part[0]]}-{letter}" for part in written.split() for letter in part[2:]]


def _hosts() -> Iterator[prices.Host]:
    shapes = [(f"{series}-{cpus}", cpus, cpus * gib) for series, (gib, sizes) in _SERIES.items() for cpus in sizes]
    shapes += [
        (f"{series}-{n}g", n * cpus, n * gib) for series, (cpus, gib) in _FOR_EACH_GPU.items() for n in (1, 2, 4, 8)
    ]
    for name, cpus, gib in [*shapes, ("a2-megagpu-16g", 96, 1360)]:
        per_cpu, per_gib = _RATES[name.partition("-")[0]]
        yield prices.Host(name, cpus, round(gib, 2), prices.Price(cpus * per_cpu + gib * per_gib))


def offerings() -> Iterator[Offering]:
    for zone in _zones(_EVERYWHERE):
        there = [name for name, zones in _GPU_ZONES.items() if zone in _zones(zones)]
        gpus = {(name, n): prices.Price(n * prices.GPU_RATES[name]) for name in there for n in (1, 2, 4, 8, 16)}
        for host in _hosts():
            if not host.instance_type.startswith("t2a") or zone in _zones("c-abf"):
                yield from prices.machines(host, zone, gpus)
    # Only the total price of the first of these two machines is known.
    for name, memory, gpu, total in (
        ("a3-ultragpu-8g", 2952, "H200", _H200_MACHINE),
        ("a4-highgpu-8g", 3968, "B200", None),
    ):
        [machine] = prices.machines(
            prices.Host(name, 224, memory, prices.Price(None)), "us-central1-b", {(gpu, 8): prices.Price(None)}
        )
        yield machine._replace(hourly_usd=total)
    for version, (rate, sizes, zone) in _TPUS.items():
        yield from (prices.tpu(f"tpu-{version}-{size}", zone, prices.Price(round(rate * size, 5))) for size in sizes)


def collect() -> tuple[list[Offering], dict[str, Any]]:
    return list(offerings()), {"date": DATE, "origin": "a rate card of list prices", "packages": []}
