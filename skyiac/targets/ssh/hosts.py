"""A pool's hosts as they are now, and which of them have room for a node."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from skyiac.errors import SkyiacError
from skyiac.spec.accelerators import Accelerator
from skyiac.targets.api.gpus import Gpu, counted_by_model, listed_in
from skyiac.targets.hosts.login import Login
from skyiac.targets.hosts.on_node.abilities import MEMORY_SLACK
from skyiac.targets.hosts.rpc import RpcClient, rpc_client_for

Entry = Mapping[str, Any]
"""A host as it is stored: its login, and perhaps its `address`."""
T = TypeVar("T")


def rpc(entry: Entry) -> RpcClient:
    return rpc_client_for(Login.stored(dict(entry)), "skyiac.targets.ssh.on_node.host")


def ask_each(entries: Sequence[Entry], ask: Callable[[Entry], T]) -> list[T | SkyiacError]:
    def attempt(entry: Entry) -> T | SkyiacError:
        try:
            return ask(entry)
        except SkyiacError as error:
            return error

    pool = ThreadPoolExecutor(16)
    try:
        return list(pool.map(attempt, entries))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Need:
    """Of one node."""

    gpus: Accelerator | None
    cpus: float
    memory_gb: float
    arch: str | None
    is_whole: bool

    @classmethod
    def stored(cls, inputs: Mapping[str, Any]) -> "Need":
        gpus = [Accelerator(name, count) for name, count in inputs.get("accelerators", {}).items()]
        return cls(next(iter(gpus), None), inputs["cpus"], inputs["memoryGb"], inputs.get("arch"), inputs["exclusive"])

    def to_store(self) -> dict[str, Any]:
        given = {"accelerators": self.gpus and self.gpus.as_json(), "arch": self.arch}
        always = {"cpus": self.cpus, "memoryGb": self.memory_gb, "exclusive": self.is_whole}
        return always | {key: value for key, value in given.items() if value}

    @property
    def gpu_count(self) -> int:
        return math.ceil(self.gpus.count) if self.gpus else 0


@dataclass(frozen=True)
class Host:
    entry: Entry
    machine: str
    """The same by whichever name, and for whichever user."""
    user: str
    system: str
    arch: str
    cpus: int
    memory_gb: float
    address: str
    gpu_list: str
    busy: Sequence[str]
    """The GPUs that any program is using."""
    claims: Sequence[Mapping[str, Any]]

    @classmethod
    def at(cls, entry: Entry) -> "Host":
        """As it was a moment ago. Only under its lock is that sure to be so still."""
        return cls(entry, **rpc(entry).remembered("describe"))

    @property
    def name(self) -> str:
        return str(self.entry["host"])

    @cached_property
    def gpus(self) -> list[Gpu]:
        return listed_in(self.gpu_list, self.memory_gb)

    @property
    def free_gpus(self) -> list[Gpu]:
        taken = {*self.busy, *(str(uuid) for claim in self.claims for uuid in claim["gpus"])}
        return [] if any(one["isWhole"] for one in self.claims) else [one for one in self.gpus if one.uuid not in taken]

    @property
    def summary(self) -> str:
        return f"{self.cpus} CPUs, {self.memory_gb:.0f} GB, {counted_by_model(self.gpus) or 'no GPU'}"

    def without(self, owner: str, task: str) -> "Host":
        """As it will be once a task's own nodes have gone."""
        own = [one for one in self.claims if one["folder"].split("/")[-3:-1] == [owner, task]]
        busy = [uuid for uuid in self.busy if not any(uuid in claim["gpus"] for claim in own)]
        return replace(self, claims=[one for one in self.claims if one not in own], busy=busy)

    def lack(self, need: Need) -> str | None:
        """The field that it could not meet even if it were idle."""
        fits = {
            "arch": self.system == "Linux" and need.arch in (None, self.arch),
            "accelerators": len(_meeting(self.gpus, need)) >= need.gpu_count,
            "cpus": self.cpus >= need.cpus,
            "memory": self.memory_gb * MEMORY_SLACK >= need.memory_gb,
        }
        return next((field for field, fit in fits.items() if not fit), None)

    def gpus_for(self, need: Need) -> list[Gpu]:
        return _meeting(self.free_gpus, need)[: need.gpu_count]

    def why_full(self, need: Need) -> str | None:
        if self.lack(need):
            return f"{self.name} has {self.summary}"
        cpus, memory = (sum(claim[key] for claim in self.claims) for key in ("cpus", "memoryGb"))
        is_taken = any(claim["isWhole"] or need.is_whole for claim in self.claims)
        is_taken |= cpus + need.cpus > self.cpus or memory + need.memory_gb > self.memory_gb * MEMORY_SLACK
        if not is_taken and len(self.gpus_for(need)) == need.gpu_count:
            return None
        in_the_way = [claim for claim in self.claims if is_taken or claim["gpus"]]
        reasons = [f"claimed by {claim['by']}" for claim in in_the_way]
        others = (one for one in self.gpus if not any(one.uuid in claim["gpus"] for claim in self.claims))
        reasons += [f"running another program on GPU {one.index}" for one in others if one.uuid in self.busy]
        return f"{self.name} is {' and '.join(dict.fromkeys(reasons))}"


def _meeting(gpus: Sequence[Gpu], need: Need) -> list[Gpu]:
    return [gpu for gpu in gpus if need.gpus and gpu.meets(need.gpus)]


def look_at(entries: Sequence[Entry]) -> tuple[list[Host], list[SkyiacError]]:
    """Each machine once, and why the others did not answer."""
    answers = ask_each(entries, Host.at)
    hosts: dict[str, Host] = {}
    for host in (one for one in answers if isinstance(one, Host)):
        hosts.setdefault(host.machine, host)
    return list(hosts.values()), [one for one in answers if isinstance(one, SkyiacError)]


def with_room(hosts: Sequence[Host], need: Need) -> list[Host]:
    """The tightest fit for GPUs comes first, which keeps whole hosts free. Other work goes where there is least."""
    free = [host for host in hosts if not host.why_full(need)]
    return sorted(free, key=lambda host: len(host.free_gpus) if need.gpus else len(host.claims))


def why_no_room(hosts: Sequence[Host], need: Need, nodes: int) -> str | None:
    if (free := len(with_room(hosts, need))) >= nodes:
        return None
    reasons = "; ".join(filter(None, (host.why_full(need) for host in hosts)))
    return ", as ".join(
        filter(None, (f"only {free} of {nodes} hosts are free" if free else "no host is free", reasons))
    )
