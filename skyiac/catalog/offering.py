"""The catalog's one kind of row, and where rows come from."""

from typing import NamedTuple

from skyiac.record import Record


class Offering(NamedTuple):
    """One whole machine, with its accelerators and built-in disks, in the zones of a region that price it alike."""

    cloud: str
    instance_type: str
    cpus: float | None
    memory_gb: float | None
    """Both are None for a TPU, whose hosts come with it."""
    arch: str
    accelerator: str | None
    accelerator_count: float
    accelerator_memory_gb: int | None
    """Of one whole device, as its box says."""
    local_disk_gb: int
    region: str
    zones: str
    """With spaces between. AWS's are ids, such as use1-az2, since their names differ between accounts."""
    hourly_usd: float | None
    spot_hourly_usd: float | None
    """None is unknown, never free."""
    is_estimate: bool


class Source(Record):
    cloud: str
    date: str
    origin: str
    is_bundled: bool
