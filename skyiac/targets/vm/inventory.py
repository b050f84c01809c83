"""Checks a cloud's login and prices for `skyiac check`."""

import shutil
from contextlib import closing
from dataclasses import dataclass

from skyiac.catalog.database import open_catalog
from skyiac.errors import SkyiacError
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.api.target import Checked, GpuAvailability
from skyiac.targets.vm.cloud import Cloud
from skyiac.targets.vm.request import settings_of


@dataclass(frozen=True)
class CloudInventory:
    cloud: Cloud

    def check_access(self, query: PlacementQuery) -> list[Checked]:
        cloud = self.cloud

        def row(subject: str, ok: bool, detail: str) -> Checked:
            return Checked(infra=cloud.name, subject=subject, ok=ok, detail=detail)

        if (advice := cloud.missing_login()) and query.request.location.cloud is None:
            return [row("credentials", False, advice)]
        try:
            who = cloud.log_in(settings_of(query, cloud.name))
        except SkyiacError as error:
            return [row("credentials", False, str(error))]
        with closing(open_catalog(cloud.name)) as catalog:
            source = catalog.source
        more = ". `skyiac catalog refresh` brings today's" if source.is_bundled else ""
        ssh = shutil.which("ssh")
        return [
            row("credentials", True, who),
            row("ssh", ssh is not None, ssh or "Install OpenSSH's client."),
            row("prices", True, f"as of {source.date}{more}"),
        ]

    def gpu_availability(self, query: PlacementQuery) -> list[GpuAvailability]:
        return []  # `gpus` shows the price list instead
