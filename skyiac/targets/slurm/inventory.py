"""Reports access to each cluster for `skyiac check`, and its GPUs for `skyiac gpus`."""

from collections.abc import Iterator

from skyiac.errors import SkyiacError
from skyiac.names import counted
from skyiac.spec.tree import Findings
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.api.target import Checked, GpuAvailability
from skyiac.targets.slurm.cluster import Cluster, Partition, logins_for
from skyiac.targets.slurm.config import SlurmConfig
from skyiac.targets.slurm.offers import offers


def check_access(query: PlacementQuery) -> list[Checked]:
    try:
        logins = logins_for(query.task.config.section("slurm", SlurmConfig), query.request.location.region)
    except SkyiacError as error:
        return [Checked(infra="slurm", subject="clusters", ok=False, detail=str(error))]
    found = []
    for name, login in logins:
        try:
            cluster = Cluster.at(login, name)
        except SkyiacError as error:
            found.append(Checked(infra="slurm", region=name, subject="login", ok=False, detail=str(error)))
            continue
        found += [
            Checked(infra="slurm", region=name or cluster.name, subject=subject, ok=True, detail=detail)
            for subject, detail in _facts(cluster, str(login))
        ]
    if all(check.ok for check in found):
        refusals = Findings()
        taken = offers(query, refusals)
        detail = f"sbatch would take it, in {taken[0].placement.zone}" if taken else refusals.errors[0].message
        region = taken[0].placement.region if taken else found[0].region
        found.append(Checked(infra="slurm", region=region, subject="job", ok=bool(taken), detail=detail))
    return found


def _facts(cluster: Cluster, login: str) -> Iterator[tuple[str, str]]:
    yield "login", f"as {cluster.user} on {login}, Slurm {cluster.version}"
    yield "partitions", "; ".join(map(_summary, cluster.partitions))
    yield "containers", ", ".join(cluster.programs) or "none, so tasks run without an image"


def _summary(partition: Partition) -> str:
    limit = f", up to {partition.facts['MaxTime']}" if partition.most_minutes else ""
    default = " (default)" if partition.is_default else ""
    return f"{partition.name}{default}: {counted(len(partition.nodes), 'node')}{limit}"


def gpu_availability(query: PlacementQuery) -> list[GpuAvailability]:
    """Counts each cluster's GPUs by model. A node that is in several partitions counts once."""
    found, location = [], query.request.location
    for name, login in logins_for(query.task.config.section("slurm", SlurmConfig), location.region):
        cluster = Cluster.at(login, name)
        nodes = {
            node.name: node
            for partition in cluster.partitions
            if location.zone in (None, partition.name)
            for node in partition.nodes
        }
        installed = [(gres.name, gres, node) for node in nodes.values() for gres in node.gpus]
        for model in dict.fromkeys(model for model, _, _ in installed):
            some = [(gres, node) for own, gres, node in installed if own == model]
            counts = [gres.count for gres, _ in some]
            free = sum(gres.count - gres.used for gres, node in some if node.is_in_service)
            facts = {"total": sum(counts), "free": free, "most_on_a_node": max(counts)}
            found.append(GpuAvailability(infra="slurm", region=name or cluster.name, accelerator=model, **facts))
    return found
