"""Reports access to each pool's hosts for `skyiac check`, and their GPUs for `skyiac gpus`."""

from skyiac.errors import SkyiacError
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.api.target import Checked, GpuAvailability
from skyiac.targets.ssh.hosts import Host, ask_each, describe_hosts
from skyiac.targets.ssh.pools import hosts_of, pools_for


def check_access(query: PlacementQuery) -> list[Checked]:
    try:
        pools = pools_for(query)
    except SkyiacError as error:
        return [Checked(infra="ssh", subject="pools", ok=False, detail=str(error))]
    found = []
    for name, entries in ((name, hosts_of(pool)) for name, pool in pools.items()):
        answers = ask_each(entries, Host.at)
        for entry, host in zip(entries, answers, strict=True):
            detail = _summary(host) if isinstance(host, Host) else str(host)
            found.append(
                Checked(infra="ssh", region=name, subject=entry["host"], ok=isinstance(host, Host), detail=detail)
            )
    return found


def _summary(host: Host) -> str:
    reservations = (f"claimed by {reservation['by']} ({reservation['path']})" for reservation in host.reservations)
    return "; ".join([f"as {host.user}: {host.summary}", *reservations])


def gpu_availability(query: PlacementQuery) -> list[GpuAvailability]:
    found = []
    for name, pool in pools_for(query).items():
        hosts, failures = describe_hosts(hosts_of(pool))
        if not hosts:
            raise failures[0]
        for model in dict.fromkeys(gpu.names[0] for host in hosts for gpu in host.gpus):
            counts = [sum(gpu.names[0] == model for gpu in host.gpus) for host in hosts]
            free = sum(gpu.names[0] == model for host in hosts for gpu in host.free_gpus)
            found.append(
                GpuAvailability(
                    infra="ssh",
                    region=name,
                    accelerator=model,
                    total=sum(counts),
                    free=free,
                    most_on_a_node=max(counts),
                )
            )
    return found
