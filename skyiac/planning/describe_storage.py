"""Describes a stack's buckets, volumes and mounts as the entries and warnings of a plan."""

from collections.abc import Mapping, Sequence

from skyiac.graph import GroupKey
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.names import first_few
from skyiac.plans.model import Change, MountPlan, SharedPlan
from skyiac.state.approval import ApprovedTask
from skyiac.storage.model import Mount, StorageStatus


def price_text(status: StorageStatus) -> str:
    if status.monthly_usd is not None:
        prefix = "at least " if status.is_lower_bound else ""
        return f"{prefix}${status.monthly_usd:,.2f} a month"
    return f"${status.usd_per_gb_month:g} a GB a month" if status.usd_per_gb_month else "price unknown"


def kept_for_others(status: StorageStatus, users: Sequence[str]) -> str:
    return f"The {status.title} ({status.location}) is not deleted, because it is in use by {first_few(users)}."


def mount_plans(task: ApprovedTask) -> tuple[MountPlan, ...]:
    return tuple(
        MountPlan(
            destination=mount.destination or ", ".join(task.job.artifacts),
            source=_source(mount),
            mode=mount.mode,
            read_only=mount.read_only,
            note="; ".join(
                filter(None, (mount.note, "it exists, and is not the stack's" if _is_external(mount) else ""))
            ),
        )
        for mount in task.pin.mounts
    )


def _is_external(mount: Mount) -> bool:
    return mount.data is not None and not mount.data.is_own


def _source(mount: Mount) -> str:
    if mount.remote:
        return mount.remote.url
    whole = f"{mount.data.kind} {mount.data.label.lstrip('@')}" if mount.data else f"the host's {mount.host_path}"
    return f"{whole}/{mount.sub_path}" if mount.sub_path else whole


def data_plans(
    after: Mapping[GroupKey, StorageStatus], used: set[GroupKey], snapshot: StackSnapshot
) -> list[SharedPlan]:
    """Summarises each bucket and volume. `after` has those that remain after the plan, and `used` those in use."""
    found = []
    for name, status in (snapshot.storage | dict(after)).items():
        retention = "kept after `destroy`" if status.persistent else "deleted by `destroy` at the latest"
        if name not in used:
            until = "until `skyiac destroy --delete-data`" if status.persistent else "while another stack uses it"
            retention = f"kept, {until}"
        facts = [
            status.location,
            *([f"{status.gigabytes:g} GB"] if status.gigabytes else []),
            price_text(status),
            retention,
        ]
        summary = ", ".join(facts) if name in after else f"{status.location}, will be deleted with all that it holds"
        found.append(SharedPlan(name=str(name), summary=summary))
    return found


def data_risks(
    after: Mapping[GroupKey, StorageStatus],
    tasks: Sequence[ApprovedTask],
    changes: Sequence[Change],
    snapshot: StackSnapshot,
) -> list[str]:
    """Warns of storage that will be deleted or stop being persistent, and of nodes that become privileged."""
    found, busy = [], {change.task for change in changes}
    for name, status in snapshot.storage.items():
        if name not in after:
            found.append(f"The {status.title} ({status.location}) will be deleted, with all that it holds.")
        elif status.persistent and not after[name].persistent:
            found.append(f"The {status.title} will no longer be kept: `destroy` will delete all that it holds.")
    return found + [
        f"The nodes of {task.name} are privileged, to mount buckets. That gives its scripts control of their machines."
        for task in tasks
        if task.name in busy and any(mount.is_privileged for mount in task.pin.mounts)
    ]
