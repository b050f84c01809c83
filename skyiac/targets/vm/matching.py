"""The machines of a catalog that meet a request."""

from dataclasses import dataclass, replace

from skyiac.catalog.accelerators import maker
from skyiac.catalog.database import Catalog, Where
from skyiac.catalog.offering import Offering
from skyiac.spec.accelerators import Accelerator
from skyiac.spec.units import amount
from skyiac.targets.vm.cloud import Cloud

_USUAL_CPUS, _USUAL_MEMORY = "8+", "4x"


@dataclass(frozen=True)
class Wants:
    """A request's fields that choose a machine. None leaves one open."""

    instance_type: str | None = None
    models: tuple[str, ...] = ()
    """Any one of these accelerators."""
    count: float | None = None
    cpus: str | None = None
    memory: str | None = None
    arch: str | None = None
    local_disk: str | None = None
    region: str | None = None
    zone: str | None = None
    """As the catalog names it."""

    @property
    def names_one_type(self) -> bool:
        return self.instance_type is not None and not set(self.instance_type) & set("*?[")


def models_for(accelerator: Accelerator, catalog: Catalog) -> tuple[str, ...]:
    """By memory, by name in any case, or by a part of just one name, as a100-80."""
    sizes, wanted = catalog.accelerators(), accelerator.name.lower()
    if accelerator.is_by_memory:
        return tuple(name for name, size in sizes.items() if size and accelerator.fits_memory(maker(name), size))
    exact = [name for name in sizes if name.lower() == wanted]
    # A10 is a model of its own, not short for A10G or A100.
    partial = [name for name in sizes if "-" in wanted and name.lower().startswith(wanted) and name.endswith("GB")]
    return tuple(exact or (partial if len(partial) == 1 else ()))


def fitting(wants: Wants, catalog: Catalog, cloud: Cloud) -> list[Offering]:
    """Machines with no price count only when none has one."""
    for priced in (True, False):
        for attempt in _attempts(wants):
            if found := _select(attempt[0], catalog, cloud, usual_types=attempt[1], priced=priced):
                return found
    return []


def _attempts(wants: Wants) -> list[tuple[Wants, bool]]:
    """From the most usual reading of the request to the widest, and whether each keeps to the usual types."""
    counts = [wants.count, 1] if wants.count and wants.count < 1 else [wants.count]
    comes_with_its_own = wants.models or wants.instance_type
    arches = [wants.arch] if wants.arch else ["x86_64", None] if comes_with_its_own else ["x86_64"]
    types = [False] if comes_with_its_own else [True, False]
    return [(replace(wants, count=count, arch=arch), usual) for count in counts for arch in arches for usual in types]


def _select(wants: Wants, catalog: Catalog, cloud: Cloud, *, usual_types: bool, priced: bool) -> list[Offering]:
    patterns = cloud.default_types if usual_types else [wants.instance_type or "*"]
    where = Where(wants.region, wants.zone, priced)
    found = catalog.machines(wants.models, patterns, where)
    if not found and wants.instance_type and not wants.models:  # a type that comes with its accelerators
        found = catalog.machines(None, patterns, where)
    sized = {number: machine for number, machine in found.items() if _meets(machine, wants)}
    roomy = {number: machine for number, machine in sized.items() if _is_roomy(machine, wants, cloud)}
    return catalog.in_every_place(roomy if roomy or usual_types else sized, where)


def _meets(machine: Offering, wants: Wants) -> bool:
    return (
        wants.arch in (None, machine.arch)
        and (not wants.models or wants.count in (None, machine.accelerator_count))
        and (wants.local_disk is None or _has(machine.local_disk_gb, wants.local_disk.partition(":")[2]))
        and _has_size(machine, wants.cpus, wants.memory)
    )


def _is_roomy(machine: Offering, wants: Wants, cloud: Cloud) -> bool:
    """SkyPilot's floor for what a task leaves open. Without one, the cheapest host would starve any job."""
    usual = cloud.usual_cpus(machine) if machine.accelerator else None
    if wants.names_one_type or wants.memory or (machine.accelerator and not usual):
        return True
    return _has_size(machine, wants.cpus or (f"{usual}+" if usual else _USUAL_CPUS), _USUAL_MEMORY)


def _has_size(machine: Offering, cpus: str | None, memory: str | None) -> bool:
    if machine.cpus is None or machine.memory_gb is None:  # a TPU comes with its hosts
        return True
    if memory and memory.endswith("x"):
        memory = f"{amount(memory) * machine.cpus}+"
    return (cpus is None or _has(machine.cpus, cpus)) and (memory is None or _has(machine.memory_gb, memory))


def _has(there: float, wanted: str) -> bool:
    return there >= amount(wanted) if wanted.endswith("+") else there == amount(wanted)
