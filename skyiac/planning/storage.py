"""The buckets and volumes that a stack's tasks ask for, laid over those that it has."""

from collections.abc import Sequence

from skyiac.errors import SkyiacError
from skyiac.graph import GroupKey, Resource
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.planning.describe_storage import kept_for_others
from skyiac.storage.model import StorageSpec, StorageStatus
from skyiac.targets.api.placement import PinnedPlacement, Shared
from skyiac.targets.storage_drivers import Purpose, bucket_driver_for, core_of, driver_for, storage_status_of


class StoragePlanner:
    def __init__(self, snapshot: StackSnapshot) -> None:
        self._snapshot, self._before = snapshot, snapshot.storage
        self._declared: dict[GroupKey, Shared] = {}
        self._users: dict[tuple[str, str], tuple[str, StorageSpec]] = {}
        """By kind and label: the first task that asked for it, and how."""
        self.held: dict[GroupKey, StorageStatus] = dict(self._before)
        """With those that the tasks so far are to get."""
        self.notices: list[str] = []

    @property
    def shared(self) -> list[Shared]:
        """With what no task asks for any more and would be deleted, were another stack not using it."""
        unwanted = [name for name, one in self._before.items() if name not in self._declared and not one.persistent]
        for name, users in self._snapshot.used_by_others(unwanted).items():
            self._declared[name] = Shared(name=str(name), summary="", resources=tuple(self._as_it_is(name)))
            self.notices.append(kept_for_others(self._before[name], users))
        return list(self._declared.values())

    def lacks_data_of(self, pin: PinnedPlacement) -> bool:
        """It may have been deleted, or made by a run that was interrupted, so it must be looked for again."""
        own = (mount.data for mount in pin.mounts if mount.data and mount.data.is_own and not mount.data.goes_with)
        return any(data.group not in self._before for data in own)

    def keep_for(self, pin: PinnedPlacement) -> None:
        """For a task that is left as it was last applied."""
        groups = {mount.data.group for mount in pin.mounts if mount.data}
        self._declared |= {one.key: one for one in self._last_shared() if one.key in groups}

    def add(self, data: StorageSpec, purpose: Purpose) -> None:
        """Raises a SkyiacError for what cannot be."""
        self._check_sharing(data, purpose.task.name)
        if not data.is_own:
            return
        storage_driver, earlier = driver_for(data.store), self._declared.get(data.group)
        resources = (
            earlier.resources if earlier else self._as_it_is(data.group) or storage_driver.compile(data, purpose)
        )
        core, holding = core_of(data.group, resources), storage_status_of(data.group, resources)
        assert core and holding
        there = self._before.get(data.group)
        if there and there.gigabytes and data.gigabytes and data.gigabytes < there.gigabytes:
            raise SkyiacError(f"{there.title} has {there.gigabytes:g} GB, and cannot shrink. Ask for that or more.")
        if data.gigabytes and data.gigabytes > (holding.gigabytes or 0):
            core = storage_driver.grown(core, data.gigabytes)
        # A task that only refers to it by name has no say in whether it lasts.
        lasts = holding.persistent if data.must_exist else data.persistent or bool(earlier and holding.persistent)
        core = core.model_copy(update={"protect": lasts})
        others = [*resources, *(bucket_driver_for(data.store).granted(data, core) if data.user else ())]
        resources = (core, *{one.key: one for one in others if one.key != core.key}.values())
        self._declared[data.group] = Shared(
            name=str(data.group), summary="", resources=resources, goes_with=data.goes_with
        )
        self.held[data.group] = storage_status_of(data.group, resources) or holding
        if not (earlier or there):
            self._tell_of_namesakes(data)

    def _last_shared(self) -> Sequence[Shared]:
        return self._snapshot.last_approval.shared if self._snapshot.last_approval else ()

    def _as_it_is(self, group: GroupKey) -> list[Resource]:
        """As it was approved, if that is what exists, since a provider rewrites the inputs in the state."""
        if group not in self._before:
            return []
        approved = next((one.resources for one in self._last_shared() if one.key == group), ())
        if storage_status_of(group, approved) == self._before[group]:
            return list(approved)
        existing = self._snapshot.clusters[group].existing
        return [Resource.model_validate(one.model_dump()) for one in existing]

    def _check_sharing(self, data: StorageSpec, task: str) -> None:
        other, theirs = self._users.setdefault((data.kind, data.label), (task, data))
        if data.label.startswith("@") or other == task:
            return
        if theirs.group != data.group or theirs.place not in (None, data.place):
            advice = "Give it a 'store', or run both on one target." if data.kind == "bucket" else "Run both there."
            raise SkyiacError(f"{other} has the {data.kind} {data.name} on {theirs.store}, out of reach here. {advice}")
        if data.is_disk:
            raise SkyiacError(f"{other} has the volume {data.name} too, but a disk serves one node. Share a bucket.")
        if data.access_mode in ("ReadWriteOnce", "ReadWriteOncePod"):
            self.notices.append(
                f"{other} and {task} share the claim {data.name}, which is {data.access_mode}. One may have to wait "
                "until the other's pod has gone: add --down, or use access_mode: ReadWriteMany."
            )

    def _tell_of_namesakes(self, data: StorageSpec) -> None:
        for there in self._before.values():
            if there.kind == data.kind and there.name == data.name:
                self.notices.append(f"The new {there.title} starts empty. What is in {there.location} stays there.")
