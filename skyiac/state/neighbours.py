"""The other stacks of a state, and which of them use a bucket or a volume."""

import os
from contextlib import suppress
from pathlib import Path

from skyiac.spec.project import NO_PROJECT, Project
from skyiac.state.approval import Approval
from skyiac.state.backend import Backend
from skyiac.state.errors import UnreadableError
from skyiac.state.migrate import stack_keys
from skyiac.state.stack import StackState
from skyiac.storage.model import Mount, Remote, StorageStatus


def all_stacks(backend: Backend) -> list[StackState]:
    """Of every project, each under the project name with which it is stored."""
    names = (key.split("/")[-2:] for key in stack_keys(backend.store))
    return [StackState(Project(project, Path.cwd()), name, backend) for project, name in names]


def title_of(stack: StackState) -> str:
    """Names one of `all_stacks` to someone who is in another project or folder."""
    record = stack.folder_record() if stack.project.name.partition(".")[0] == NO_PROJECT else None
    if record and not record.project:
        return f"stack {stack.name} of the folder {record.folder}"
    return f"stack {stack.name} of the project {record.project if record else stack.project.name}"


def users_of(stack: StackState, holding: StorageStatus) -> list[str]:
    """The other stacks that have not been destroyed and that mount it, copy from it or save to it."""
    others = (other for other in all_stacks(stack.backend) if other.key() != stack.key())
    return [title_of(other) for other in others if any(_uses(one, holding) for one in _approvals_at_work(other))]


def _approvals_at_work(stack: StackState) -> list[Approval]:
    """The latest, and those of jobs that are still under way. A stack that cannot be read counts as live."""
    try:
        history = stack.ledger.read()
    except UnreadableError:
        serials = set(stack.approval_serials())
    else:
        if history.is_destroyed or history.approved is None:
            return []
        active = (job for jobs in history.jobs.values() for job in jobs.values() if job.is_active)
        serials = {history.approved.serial, *(job.created.serial for job in active if job.created.serial)}
    found = []
    for serial in serials:
        with suppress(UnreadableError):
            found.append(stack.stored_approval(serial))
    return found or list(filter(None, [stack.last_readable_approval()]))


def _uses(approval: Approval, holding: StorageStatus) -> bool:
    pins = (pin for task in approval.tasks for pin in (task.pin, *task.pin.fallbacks))
    is_mounted = any(_is_mount_of(mount, holding) for pin in pins for mount in pin.mounts)
    return is_mounted or any(_is_in(task.staging_object, holding) for task in approval.tasks)


def _is_mount_of(mount: Mount, holding: StorageStatus) -> bool:
    if os.path.isabs(holding.location):
        return mount.folder is not None and Path(mount.folder).is_relative_to(holding.location)
    if (data := mount.data) and (data.store, data.name) == (holding.store, holding.name):
        return not (data.place and holding.place) or data.place == holding.place
    return _is_in(mount.remote, holding)


def _is_in(remote: Remote | None, holding: StorageStatus) -> bool:
    return remote is not None and (remote.store, remote.bucket) == (holding.store, holding.name)
