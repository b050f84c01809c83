"""Finds the configured pools, and resolves a task's settings for each."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skyiac.errors import InputError, SkyiacError, did_you_mean
from skyiac.spec.models.base import validated
from skyiac.spec.models.host_pools import HostPool
from skyiac.spec.tree import Findings, YamlNode
from skyiac.spec.yaml_reader import read_documents
from skyiac.targets.api.placement import PlacementQuery
from skyiac.targets.hosts.login import Login
from skyiac.targets.hosts.settings import settings_for
from skyiac.targets.ssh.config import SshConfig, SshContext

FILE = "~/.sky/ssh_node_pools.yaml"


def pools_for(query: PlacementQuery) -> dict[str, HostPool]:
    """Returns the pools that the task may use. Raises a SkyiacError if there are none."""
    section, named = query.task.config.section("ssh", SshConfig), query.request.location.place
    pools = dict(section.pools) if section else {}
    if named not in pools:
        pools |= {name: pool for name, pool in _in_the_file().items() if name not in pools}
    allowed = [name.removeprefix("ssh-") for name in section.allowed_node_pools] if section else []
    for name in [named] if named else () if allowed == ["all"] else allowed:
        if name not in pools:
            others = did_you_mean(name, pools) or (f" There is {', '.join(pools)}." if pools else "")
            raise SkyiacError(f"there is no pool '{name}'.{others} Pools are in config.ssh.pools, or in {FILE}.")
    if not pools:
        raise SkyiacError(f"there is no pool. List your hosts in config.ssh.pools, or in {FILE}.")
    return {name: pools[name] for name in ([named] if named else pools if allowed in ([], ["all"]) else allowed)}


def is_set_up(query: PlacementQuery) -> bool:
    section = query.task.config.section("ssh", SshConfig)
    return bool(section and section.pools) or Path(FILE).expanduser().exists()


def as_written(query: PlacementQuery) -> object:
    """Returns the hosts of each usable pool, so that a plan notices a change in the pools file."""
    try:
        return {name: hosts_of(pool) for name, pool in pools_for(query).items()}
    except SkyiacError:
        return None


def _in_the_file() -> dict[str, HostPool]:
    path, findings = Path(FILE).expanduser(), Findings()
    pools: dict[str, HostPool | None] = {}
    for document in read_documents(path, FILE, findings)[:1] if path.exists() else ():
        if not document.is_map:
            raise InputError([document.diagnostic("must be a map of pools, each with its 'hosts'.")])
        pools = {
            name: validated(HostPool, _without_passwords(pool), findings) for name, pool in document.fields.items()
        }
    findings.raise_errors()
    return {name: pool for name, pool in pools.items() if pool}


def _without_passwords(pool: YamlNode) -> YamlNode:
    """Drops the `password` fields, which only SkyPilot needs, to install Kubernetes with sudo."""
    if (hosts := pool.get("hosts")) and hosts.items:
        pool = pool.with_field("hosts", hosts.with_value([host.without("password") for host in hosts.items]))
    return pool.without("password")


def hosts_of(pool: HostPool) -> list[dict[str, Any]]:
    """Returns the pool's hosts in the form in which they are stored."""
    found = []
    for host in pool.hosts:
        named_user, _, name = host.ip.rpartition("@")
        login = Login(name, named_user or host.user or pool.user, host.port, host.identity_file or pool.identity_file)
        found.append(login.to_store() | ({"address": host.address} if host.address else {}))
    return found


def settings_in(query: PlacementQuery, pool: str) -> tuple[YamlNode, SshContext]:
    written = settings_for(query, "ssh", ("context_configs", pool), ("context_configs", f"ssh-{pool}"))
    data: Mapping[str, Any] = written.without("pools", "allowed_node_pools", "context_configs").data()
    return written, SshContext.model_validate(data)
