"""Writes each cloud's bundled prices again: `make catalog`."""

from collections.abc import Iterable

from skyiac.catalog import snapshot
from skyiac.catalog.offering import Offering
from skyiac.plugins import load_part


def by_region(offerings: Iterable[Offering]) -> list[Offering]:
    zones: dict[Offering, set[str]] = {}
    for one in offerings:
        zones.setdefault(one._replace(zones=""), set()).add(one.zones)
    joined = (one._replace(zones=" ".join(sorted(some))) for one, some in zones.items())
    return sorted(
        joined, key=lambda one: (one.cloud, one.instance_type, one.accelerator or "", one.accelerator_count, one.region)
    )


def main() -> None:
    for cloud in snapshot.priced_clouds():
        if (prices := snapshot.price_list(cloud)).rebuild:
            offerings, facts = load_part(cloud, prices.rebuild)()
            prices.write(by_region(offerings), facts)
            print(f"{cloud}: {len(offerings):,} rows, {prices.rows_file.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
