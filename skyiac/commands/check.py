"""`check` and `gpus`: which targets can be used, and what they have."""

from collections.abc import Iterator

from skyiac.catalog.accelerators import GIGABYTES
from skyiac.catalog.offering import Source
from skyiac.commands.prices import CLOUDS, Priced, cheapest_of_each, meets, offerings_at
from skyiac.errors import SkyiacError, did_you_mean
from skyiac.events import Emit, Warned, ignore
from skyiac.planner.lookup import Reference, load_target
from skyiac.plugins import all_plugins, descriptors, is_installed
from skyiac.record import Record
from skyiac.spec.accelerators import parse_accelerators
from skyiac.spec.load import load_command
from skyiac.spec.location import Location, parse_infra
from skyiac.spec.overrides import Overrides
from skyiac.spec.project import find_project
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.api.target import Checked, GpuAvailability, Target
from skyiac.targets.registry import TARGETS


class CheckReport(Record):
    format_version: int = 1
    ok: bool
    """Of the targets that were named or are set up."""
    checks: list[Checked]


class GpuReport(Record):
    format_version: int = 1
    accelerators: list[GpuAvailability]
    """What your own machines and clusters have."""
    prices: list[Priced]
    """What the clouds rent out, cheapest first."""
    sources: list[Source]


def check(target: Reference | None = None, overrides: Overrides | None = None) -> CheckReport:
    """With a stack or a task file, its own contexts and queues are the ones that are tried."""
    checks: dict[Checked, bool] = {}
    for candidate, query, counts in _queries(target, overrides):
        loaded = Checked(infra=candidate.name, subject="plugin", ok=True, detail="It loads, and has no checks.")
        for checked in candidate.inventory.check_access(query) if candidate.inventory else [loaded]:
            checks[checked] = checks.get(checked, False) or counts
    # A broken plugin that a task names has raised its error by now. The others keep no task from running.
    for plugin in all_plugins():
        if plugin.error:
            checks[Checked(infra=plugin.name, subject="plugin", ok=False, detail=plugin.error)] = False
    return CheckReport(ok=all(checked.ok for checked, counts in checks.items() if counts), checks=list(checks))


def gpus(overrides: Overrides | None = None, *, accelerator: str | None = None, emit: Emit = ignore) -> GpuReport:
    """`accelerator` is written as in a task. Without a count it stands for any."""
    infra = overrides.resources.get("infra") if overrides else None
    try:
        location = parse_infra(str(infra)) if infra else Location()
        wanted = parse_accelerators(accelerator).options[0] if accelerator else None
    except ValueError as error:
        raise SkyiacError(str(error)) from error
    storage_planner = (
        [] if location.cloud in CLOUDS or (location.region and not location.cloud) else _stock(overrides, emit)
    )
    offerings, sources = offerings_at(location) if location.cloud in (None, *CLOUDS) else ([], [])
    if accelerator and wanted:
        any_count = wanted.name == accelerator.strip()
        names = {*(one.accelerator for one in storage_planner), *(one.accelerator or "" for one in offerings)}
        storage_planner = [
            one for one in storage_planner if meets(one.accelerator, GIGABYTES.get(one.accelerator), wanted)
        ]
        of_model = [one for one in offerings if meets(one.accelerator or "", one.accelerator_memory_gb, wanted)]
        offerings = [one for one in of_model if any_count or one.accelerator_count == wanted.count]
        if not (storage_planner or offerings):
            sizes = sorted({(one.accelerator_count, one.accelerator) for one in of_model})
            others = ", ".join(f"{name}:{count:g}" for count, name in sizes)
            advice = f" There is {others}." if others else did_you_mean(wanted.name, names)
            raise SkyiacError(f"No machine has {accelerator}.{advice or ' `skyiac gpus` lists what there is.'}")
    return GpuReport(accelerators=storage_planner, prices=cheapest_of_each(offerings), sources=sources)


def _stock(overrides: Overrides | None, emit: Emit) -> list[GpuAvailability]:
    found = []
    for target, query, counts in _queries(None, overrides):
        try:
            found += target.inventory.gpu_availability(query) if counts and target.inventory else []
        except SkyiacError as error:
            if query.request.location.cloud:
                raise
            emit(Warned(str(error)))  # one cluster that is out of reach must not hide the rest
    return found


def _queries(reference: Reference | None, overrides: Overrides | None) -> Iterator[tuple[Target, PlacementQuery, bool]]:
    overrides = overrides or Overrides()
    if reference is None:
        loaded = load_command("true", "check", find_project(), overrides, user_config=True)
    else:
        loaded = load_target(reference, None, overrides)[2]
    loaded.findings.raise_errors()
    for task in loaded.tasks or filter(None, [loaded.outline]):
        for request in task.spec.resources.requests:
            query, named = PlacementQuery(task, request, "check", declared_queues=loaded.queues), request.location.cloud
            if named and not is_installed(named):
                raise SkyiacError(f"This release has no target for {named}. It has {', '.join(descriptors())}.")
            for target in [TARGETS[named]] if named else TARGETS.values():
                yield target, query, bool(named) or target.is_configured(query)
