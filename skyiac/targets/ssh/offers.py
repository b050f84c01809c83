"""Finds the pools that could run a task. Its hosts and GPUs are chosen only when they are reserved."""

from dataclasses import dataclass
from ipaddress import ip_address

from skyiac.errors import InputError, SkyiacError
from skyiac.names import counted, first_few
from skyiac.spec.models.host_pools import HostPool
from skyiac.spec.tree import Findings
from skyiac.storage.model import Mount
from skyiac.targets.api.mounts import mounts_at
from skyiac.targets.api.placement import Offer, Placement, PlacementQuery
from skyiac.targets.hosts.mounts import mount_support
from skyiac.targets.hosts.settings import about
from skyiac.targets.hosts.validate import check_hosts, check_paths, warn_of_sudo
from skyiac.targets.ssh.hosts import Host, Need, describe_hosts, rpc, why_no_capacity
from skyiac.targets.ssh.pools import hosts_of, pools_for, settings_in

_FOR_PODS = ("pod_config", "custom_metadata", "provision_timeout")


def check(query: PlacementQuery) -> Findings:
    findings, request = check_hosts(query, "ssh"), query.request
    if request.location.zone:
        findings.errors.append(query.diagnostic("a pool has no zones. Write infra: ssh/POOL.", "zone"))
    if request.fields.image_id:
        message = "a pool's hosts run no images. To run there without it, add --image-id none."
        findings.errors.append(query.diagnostic(message, "image_id"))
    if request.accelerator and request.accelerator.count < 1:
        findings.warnings.append(query.diagnostic("takes a whole GPU in a pool, where none is shared.", "accelerators"))
    written, settings = settings_in(query, request.location.place or "")
    for key in filter(written.get, _FOR_PODS):
        findings.warnings.append(about(written, "ssh", "has no effect: there are no pods in a pool.", key))
    warn_of_sudo(query, findings, "ssh", "the host", is_allowed=settings.allow_sudo)
    return findings


def offers(query: PlacementQuery, findings: Findings) -> list[Offer]:
    try:
        pools = {} if findings.errors else pools_for(query)
    except InputError as error:
        findings.errors += error.diagnostics
        return []
    except SkyiacError as error:
        findings.errors.append(query.diagnostic(str(error), "infra"))
        return []
    tried = [_try(query, name, pool) for name, pool in pools.items()]
    if not (fitting := [(trial.offer, trial) for trial in tried if trial.offer]):
        findings.errors += [error for trial in tried for error in trial.findings.errors]
        return []
    current = query.current.where if query.current else None
    ranks = [
        (bool(query.objection(offer.placement)), offer.placement.where != current, trial.is_full)
        for offer, trial in fitting
    ]
    # Only the best-ranked offers compete on price, which must neither move running nodes nor pick a full pool.
    best = [pair for pair, rank in zip(fitting, ranks, strict=True) if rank == min(ranks)]
    findings.warnings += [warning for _, trial in best for warning in trial.findings.warnings]
    return [offer for offer, _ in best]


@dataclass(frozen=True)
class _Trial:
    findings: Findings
    offer: Offer | None = None
    is_full: bool = False


def _try(query: PlacementQuery, name: str, pool: HostPool) -> _Trial:
    findings = Findings()
    fields, settings, entries = query.request.fields, settings_in(query, name)[1], hosts_of(pool)
    cpus, memory = fields.cpus_and_gigabytes()
    need = Need(query.request.accelerator, cpus, memory, fields.arch, settings.exclusive)
    nodes = query.task.spec.num_nodes
    if nodes > len(entries):
        message = f"each node needs a host of its own, and the pool {name} has {len(entries)}. Lower it, or add hosts."
        findings.errors.append(query.task.source.diagnostic(message, "num_nodes"))
        return _Trial(findings)
    hosts = [] if query.offline else _hosts_that_fit(query, name, pool, need, findings)
    rpc_clients = [rpc(host.entry) for host in hosts]
    refusals = (
        f"on {client.login}, {why}" for client in rpc_clients if (why := client.cached_call("why_no_mount_namespace"))
    )
    if hosts:
        check_paths(query, findings, lambda: next(refusals, None))
    mounts = mounts_at(mount_support("ssh", rpc_clients, _refuse_named_storage), query, findings)
    if findings.errors:
        return _Trial(findings)
    gpus = need.gpus and next(
        (gpu.as_asked_for(need.gpus) for host in hosts for gpu in host.gpus if gpu.meets(need.gpus)), need.gpus
    )
    price = (
        settings.pricing.hourly(cpus, memory, {gpus.name: need.gpu_count} if gpus else {}) if settings.pricing else 0
    )
    among = first_few([str(entry["host"]) for entry in entries])
    notes = {"hosts": f"{nodes} of {among}, claimed {'whole' if need.is_whole else 'in part'}"}
    afterwards = [host.without(query.owner, query.task.name) for host in hosts]
    if why_full := why_no_capacity(afterwards, need, nodes) if hosts else None:
        message = f"in the pool {name}, {why_full}. `up --retry-until-up` waits for room."
        findings.warnings.append(query.diagnostic(message, "infra"))
    offer = Offer(
        Placement(infra="ssh", region=name, accelerators=gpus.as_json() if gpus else None, node_hourly_usd=price),
        looked_up={"pool": name, "hosts": entries, "allowSudo": settings.allow_sudo, **need.to_store()},
        notes=notes,
        mounts=mounts,
    )
    return _Trial(findings, offer, bool(why_full))


def _hosts_that_fit(query: PlacementQuery, name: str, pool: HostPool, need: Need, findings: Findings) -> list[Host]:
    hosts, failures = describe_hosts(hosts_of(pool))
    fitting, nodes = [host for host in hosts if not host.unmet_field(need)], query.task.spec.num_nodes
    absent = [query.diagnostic(str(error), "infra") for error in failures]
    if len(fitting) >= nodes:
        findings.warnings += absent
        if nodes > 1 and (public := [host.name for host in fitting if _is_public(host)]):
            message = f"the nodes on {first_few(public)} meet at public addresses. Give each host a private 'address'."
            findings.warnings.append(query.diagnostic(message, "infra"))
        return fitting
    findings.errors += absent
    if lacking := [host for host in hosts if host.unmet_field(need)]:
        field = lacking[0].unmet_field(need) or ""
        there = "; ".join(
            f"{host.name} has {host.summary}" + (f", {host.system} on {host.arch}" if field == "arch" else "")
            for host in hosts
        )
        message = f"{counted(nodes, 'host')} of the pool {name} must have this, but {there}. Ask for what there is."
        findings.errors.append(query.diagnostic(message, field))
    elif not absent:
        message = f"each node needs a host of its own, and some names in the pool {name} are of one machine."
        findings.errors.append(query.task.source.diagnostic(message, "num_nodes"))
    return []


def _is_public(host: Host) -> bool:
    return "address" not in host.entry and ip_address(host.address).is_global


def _refuse_named_storage(mount: Mount) -> Mount:
    assert mount.data
    if mount.mode == "ARTIFACTS":
        advice = "Name a bucket in config.storage.bucket, or fetch the files with `skyiac cp`."
    else:
        advice = "Give it a 'store'" if mount.data.kind == "bucket" else "Use a bucket"
        advice += ", or write a volume whose 'host_path' all hosts share."
    raise SkyiacError(f"a pool has nowhere to keep this, as the next run may get another host. {advice}")
