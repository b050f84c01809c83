"""A volume for each `disk_tier`, at the list prices of us-east-1."""

from typing import Any

from skyiac.targets.vm.cloud import Disk

_FREE_IOPS, _FREE_MEGABYTES = 3000, 125


def settings(gigabytes: int, tier: str) -> dict[str, Any]:
    most = 500 * gigabytes
    if tier in ("ultra", "best"):
        return {"volumeType": "io2", "iops": min(20000, most)}
    if tier == "high":
        return {"volumeType": "gp3", "iops": max(_FREE_IOPS, min(7000, most)), "throughput": 437}
    return {"volumeType": "gp3"}


def monthly_usd(gigabytes: float, chosen: dict[str, Any]) -> float:
    if chosen["volumeType"] == "io2":
        return float(0.125 * gigabytes + 0.065 * chosen["iops"])
    speed = 0.005 * (chosen.get("iops", _FREE_IOPS) - _FREE_IOPS)
    speed += 0.04 * (chosen.get("throughput", _FREE_MEGABYTES) - _FREE_MEGABYTES)
    return float(0.08 * gigabytes + speed)


def priced(gigabytes: int, tier: str) -> Disk:
    chosen = settings(gigabytes, tier)
    return Disk(chosen["volumeType"], gigabytes, monthly_usd(gigabytes, chosen))
