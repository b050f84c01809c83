"""Where a task may run: `infra`, and the older `cloud`, `region` and `zone`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator

from skyiac.errors import did_you_mean
from skyiac.plugins import all_plugins, descriptors
from skyiac.spec.models.base import quoted
from skyiac.spec.skypilot_names import CLOUDS, REGION_PREFIXES, WITHOUT_ZONES


@dataclass(frozen=True)
class Location:
    cloud: str | None = None
    region: str | None = None
    zone: str | None = None

    @property
    def place(self) -> str | None:
        """The region as `infra` writes it after the cloud."""
        return self.region and self.region.removeprefix(REGION_PREFIXES.get(self.cloud or "", ""))


def canonical_name(text: str) -> str:
    """Returns the name of the target that `text` is an alias of, or else `text` itself in lower case."""
    cloud = text.strip().lower()
    if cloud in CLOUDS:
        return cloud
    return next((name for name, descriptor in descriptors().items() if cloud in descriptor.aliases), cloud)


def parse_cloud(text: str) -> str:
    """Accepts each of SkyPilot's clouds and each installed target, whether or not it can be used."""
    if (cloud := canonical_name(text)) in CLOUDS:
        return cloud
    known = dict.fromkeys([*CLOUDS, *(plugin.name for plugin in all_plugins())])
    if cloud not in known:
        advice = did_you_mean(cloud, known) or f" Use one of {', '.join(known)}, or install the plugin that has it."
        raise ValueError(f"{quoted(text)} is not a known cloud.{advice}")
    return cloud


def parse_infra(text: str) -> Location:
    first, slash, rest = text.strip().partition("/")
    cloud = None if first == "*" else parse_cloud(first)
    parts = [] if not slash else [rest] if cloud in WITHOUT_ZONES else rest.split("/")
    if len(parts) > 2 or not all(parts):
        raise ValueError(f"{quoted(text)} is not CLOUD, CLOUD/REGION or CLOUD/REGION/ZONE. * stands for any.")
    region, zone = (None if part == "*" else part for part in [*parts, "*", "*"][:2])
    return Location(cloud, region and REGION_PREFIXES.get(cloud or "", "") + region, zone)


def _checked_infra(text: str) -> str:
    parse_infra(text)
    return text


Cloud = Annotated[str, AfterValidator(parse_cloud)]
Infra = Annotated[str, AfterValidator(_checked_infra)]
