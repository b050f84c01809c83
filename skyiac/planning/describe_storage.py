"""A stack's storage, in the plan's terms."""

from collections.abc import Mapping, Sequence

from skyiac.graph import Graph, GroupKey
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import first_few
from skyiac.plans.model import Change, MountPlan, SharedPlan
from skyiac.state.approval import ApprovedTask
from skyiac.storage.model import Mount, StorageStatus
from skyiac.targets.storage_drivers import storage_status_of


def holdings(graph: Graph) -> dict[GroupKey, StorageStatus]:
    return {name: one for name in graph if name.is_data and (one := storage_status_of(name, graph[name]))}


def price_text(holding: StorageStatus) -> str:
    if holding.monthly_usd is not None:
        return f"{'at least ' * holding.is_lower_bound}${holding.monthly_usd:,.2f} a month"
    return f"${holding.usd_per_gb_month:g} a GB a month" if holding.usd_per_gb_month else "price unknown"


def kept_for_others(holding: StorageStatus, users: Sequence[str]) -> str:
    return f"The {holding.title} ({holding.location}) is not deleted, because it is in use by {first_few(users)}."


def mount_plans(task: ApprovedTask) -> tuple[MountPlan, ...]:
    return tuple(
        MountPlan(
            destination=one.destination or ", ".join(task.job.artifacts),
            source=_source(one),
            mode=one.mode,
            read_only=one.read_only,
            note="; ".join(filter(None, (one.note, "it exists, and is not the stack's" * _is_borrowed(one)))),
        )
        for one in task.pin.mounts
    )


def _is_borrowed(mount: Mount) -> bool:
    return mount.data is not None and not mount.data.is_own


def _source(mount: Mount) -> str:
    if mount.remote:
        return mount.remote.url
    whole = f"{mount.data.kind} {mount.data.label.lstrip('@')}" if mount.data else f"the host's {mount.host_path}"
    return f"{whole}/{mount.sub_path}" if mount.sub_path else whole


def data_plans(
    after: Mapping[GroupKey, StorageStatus], used: set[GroupKey], snapshot: StackSnapshot
) -> list[SharedPlan]:
    """`used` are those that a task asks for."""
    found = []
    for name, one in (snapshot.storage | dict(after)).items():
        fate = "kept after `destroy`" if one.persistent else "deleted by `destroy` at the latest"
        if name not in used:
            fate = (
                f"kept, {'until `skyiac destroy --delete-data`' if one.persistent else 'while another stack uses it'}"
            )
        facts = [one.location, *([f"{one.gigabytes:g} GB"] if one.gigabytes else []), price_text(one), fate]
        summary = ", ".join(facts) if name in after else f"{one.location}, will be deleted with all that it holds"
        found.append(SharedPlan(name=str(name), summary=summary))
    return found


def data_risks(
    after: Mapping[GroupKey, StorageStatus],
    tasks: Sequence[ApprovedTask],
    changes: Sequence[Change],
    snapshot: StackSnapshot,
) -> list[str]:
    found, busy = [], {change.task for change in changes}
    for name, one in snapshot.storage.items():
        if name not in after:
            found.append(f"The {one.title} ({one.location}) will be deleted, with all that it holds.")
        elif one.persistent and not after[name].persistent:
            found.append(f"The {one.title} will no longer be kept: `destroy` will delete all that it holds.")
    return found + [
        f"The nodes of {task.name} are privileged, to mount buckets. That gives its scripts the run of their machines."
        for task in tasks
        if task.name in busy and any(mount.is_privileged for mount in task.pin.mounts)
    ]
