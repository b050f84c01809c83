"""`check` and `gpus` as text."""

import re
from collections.abc import Sequence

from skyiac.commands.check import CheckReport, GpuReport
from skyiac.commands.prices import Priced
from skyiac.targets.api.target import Checked, GpuAvailability
from skyiac.views.text import dollars, inert, table


def check_text(report: CheckReport) -> str:
    lines = []
    for where in dict.fromkeys(map(_where, report.checks)):
        lines.append(where)
        for one in (one for one in report.checks if _where(one) == where):
            lines.append(f"  {'ok' if one.ok else 'no'}  {one.subject:<11}  {one.detail}")
    return inert("\n".join(lines))


def gpus_text(report: GpuReport, *, by_machine: bool) -> str:
    rows = [
        (_where(one), one.accelerator, "unknown" if one.free is None else one.free, one.total, one.most_on_a_node)
        for one in report.accelerators
    ]
    parts = [table(("INFRA", "GPU", "FREE", "TOTAL", "MOST ON A NODE"), rows)] if rows else []
    if report.prices:
        parts.append(_by_machine(report.prices) if by_machine else _by_accelerator(report.prices))
        notes = [f"{one.cloud}: prices of {one.date}, from {one.origin}." for one in report.sources]
        notes += ["~ is an estimate."] * ("~$" in parts[-1])
        if any(one.is_bundled for one in report.sources):
            notes.append("`skyiac catalog refresh` brings today's, with spot prices and all regions.")
        parts.append(inert("\n".join(notes)))
    return "\n\n".join(parts) or "No accelerators were found. A node pool that is scaled to zero shows none."


def _by_machine(prices: Sequence[Priced]) -> str:
    rows = [
        (
            f"{one.accelerator}:{one.count:g}",
            f"{one.infra}/{one.region}",
            one.instance_type,
            f"{one.cpus:g}" if one.cpus else "-",
            f"{one.memory_gb:g} GB" if one.memory_gb else "-",
            _price(one),
            f"{dollars(one.spot_hourly_usd)} in {one.spot_region}" if one.spot_region else "unknown",
        )
        for one in prices
    ]
    return table(("GPU", "INFRA", "MACHINE", "CPUS", "MEMORY", "AN HOUR", "SPOT"), rows)


def _by_accelerator(prices: Sequence[Priced]) -> str:
    groups: dict[tuple[str, str], list[Priced]] = {}
    for one in prices:
        name = re.sub(r"^(tpu-.*-)\d+$", r"\1N", one.accelerator)  # a TPU's size is in its name
        groups.setdefault((name, one.infra), []).append(one)
    rows = []
    for (name, infra), some in sorted(groups.items()):
        sizes = {float(one.accelerator.rpartition("-")[2]) if name != one.accelerator else one.count for one in some}
        memory, least = some[0].accelerator_memory_gb, some[0]
        counts = " ".join(f"{size:g}" for size in sorted(sizes))
        cheapest = least.accelerator if name != least.accelerator else f"{name}:{least.count:g}"
        start = f"{_price(least)} for {cheapest}" if least.hourly_usd else "unknown"
        rows.append((name, f"{memory} GB" if memory else "-", infra, start, counts))
    return table(("GPU", "MEMORY", "CLOUD", "AN HOUR, FROM", "COUNTS"), rows)


def _price(one: Priced) -> str:
    return "~" * (one.is_estimate and one.hourly_usd is not None) + dollars(one.hourly_usd)


def _where(row: Checked | GpuAvailability) -> str:
    return "/".join(filter(None, (row.infra, row.region)))
