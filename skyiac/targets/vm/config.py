"""The part of a cloud's config section that all clouds share."""

from typing import Annotated, Any

from skyiac.spec.models.base import Model, Texts, quoted, read_with
from skyiac.spec.models.config import ByCluster, either

ByRegion = Annotated[Any, either("text, or a map by region", str | dict[str, str | None], str, dict)]


def _read_ranges(value: object) -> object:
    from ipaddress import IPv4Network

    ranges = []
    for written in value if isinstance(value, list) else [value]:
        try:
            ranges.append(str(IPv4Network(str(written).strip())))
        except ValueError:
            raise ValueError(f"{quoted(written)} is not an IPv4 range. Write 203.0.113.0/24, or one address.") from None
    if not ranges:
        raise ValueError("is empty, so nobody could connect. List a range, or remove it.")
    return ranges


Ranges = Annotated[tuple[str, ...], read_with(_read_ranges, str | list[str])]


class CloudConfig(Model):
    """The settings that every cloud of virtual machines has."""

    source_ranges: Ranges | None = None
    """Publishes the task's ports to these ranges, and narrows SSH to them."""
    ssh_source_ranges: Ranges | None = None
    """The ranges that may reach SSH. The default is `source_ranges`, or else anyone."""
    vpc_name: str | None = None
    subnet_names: Texts = ()
    use_internal_ips: bool = False
    ssh_proxy_command: ByRegion = None
    labels: dict[str, str] = {}
    prioritize_reservations: bool = False
    specific_reservations: Texts = ()
    remote_identity: ByCluster = None
