"""Writes each cloud's bundled prices again: `make catalog`."""

from collections.abc import Iterable

from skyiac.catalog import snapshot
from skyiac.catalog.offering import Offering
from skyiac.plugins import load_part


def by_region(offerings: Iterable[Offering]) -> list[Offering]:
    """Merges offerings that differ only in their zone, and sorts the result."""
    zones: dict[Offering, set[str]] = {}
    for offering in offerings:
        zones.setdefault(offering._replace(zones=""), set()).add(offering.zones)
    joined = (offering._replace(zones=" ".join(sorted(names))) for offering, names in zones.items())
    return sorted(
        joined,
        key=lambda offering: (
            offering.cloud,
            offering.instance_type,
            offering.accelerator or "",
            offering.accelerator_count,
            offering.region,
        ),
    )


def main() -> None:
    for cloud in snapshot.priced_clouds():
        if (prices := snapshot.price_list(cloud)).rebuild:
            offerings, facts = load_part(cloud, prices.rebuild)()
            prices.write(by_region(offerings), facts)
            print(f"{cloud}: {len(offerings):,} rows, {prices.rows_file.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
