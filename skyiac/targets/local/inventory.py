"""Reports this machine's hardware for `skyiac check` and `skyiac gpus`."""

from skyiac.names import counted
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.api.target import Checked, GpuAvailability
from skyiac.targets.hosts.on_node import probes
from skyiac.targets.local import offers
from skyiac.targets.local.folder import NodeFolder, nodes_folder


def check_access(query: PlacementQuery) -> list[Checked]:
    gpus, why_none = offers.visible_gpus()
    has = counted(len(gpus), "GPU") if gpus else f"no GPU ({why_none})"
    detail = f"{counted(probes.cpus(), 'CPU')}, {probes.memory_gb():.0f} GB, {has}"
    return [Checked(infra="local", subject="machine", ok=True, detail=detail)]


def gpu_availability(query: PlacementQuery) -> list[GpuAvailability]:
    records = (NodeFolder(path).record() for path in nodes_folder().glob("*/*"))
    assigned = {index for record in records if record for index in record["gpus"]}
    by_name: dict[str, set[str]] = {}
    for gpu in offers.visible_gpus()[0]:
        by_name.setdefault(gpu.names[0], set()).add(gpu.index)
    return [
        GpuAvailability(
            infra="local", accelerator=name, total=len(some), free=len(some - assigned), most_on_a_node=len(some)
        )
        for name, some in by_name.items()
    ]
