"""A cloud, for `check`."""

import shutil
from contextlib import closing

from skyiac.catalog.database import open_catalog
from skyiac.errors import SkyiacError
from skyiac.targets.api.target import Checked, PlacementQuery
from skyiac.targets.vm.cloud import Cloud
from skyiac.targets.vm.order import settings_of


def check_access(cloud: Cloud, query: PlacementQuery) -> list[Checked]:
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
