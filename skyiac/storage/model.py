"""What is stored of a task's storage. The agent gets these as they are."""

from typing import Literal

from skyiac.graph import GroupKey
from skyiac.plugins import descriptor_of
from skyiac.record import Record

Kind = Literal["bucket", "volume"]
ARTIFACTS = "artifacts"
"""The label of the stack's own bucket."""
ON_PODS = "/.skyiac-data"


class Remote(Record):
    """Something that is read over the network."""

    store: str
    kind: Literal["s3", "gcs", "azure", "hf", "http"]
    """The protocol."""
    url: str
    path: str = ""
    """The bucket, and what follows it."""
    endpoint: str | None = None
    login: Literal["identity", "secrets", "none"] = "none"
    keys: tuple[str, ...] = ()
    """The names of the secrets that open it."""
    may_be_public: bool = False

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    def below(self, path: str) -> "Remote":
        return self.model_copy(update={"url": f"{self.url}/{path}", "path": f"{self.path}/{path}"})


class StorageSpec(Record):
    """A bucket or a volume that a task knows by name."""

    kind: Kind
    store: str
    """A bucket's store, or else the target that keeps it."""
    name: str
    label: str
    """Its name within the stack. Unlike a name that skyiac makes up, it does not depend on the state's id."""
    is_own: bool = True
    """The stack makes it. Otherwise it is referred to, and never changed."""
    must_exist: bool = False
    persistent: bool = True
    goes_with: str | None = None
    """The task with whose nodes it comes and goes."""
    gigabytes: int | None = None
    tier: str | None = None
    labels: dict[str, str] = {}
    storage_class: str | None = None
    access_mode: str | None = None
    place: str | None = None
    """A disk's zone, a claim's CONTEXT/NAMESPACE, or a folder's cluster."""
    id: str | None = None
    """Of a disk that is referred to, or the path of a folder on a cluster."""
    login: dict[str, str | int] | None = None
    """How that cluster is reached."""
    user: str | None = None
    """Who must be given access to it, beside nodes that see to that themselves."""

    @property
    def group(self) -> GroupKey:
        return GroupKey(self.kind, f"{self.store}/{self.label}")

    @property
    def resource_name(self) -> str:
        """No task's name has a slash."""
        return f"{self.kind}/{self.label}"

    @property
    def is_disk(self) -> bool:
        return self.kind == "volume" and bool(self.store) and descriptor_of(self.store).volumes_are_disks


class Mount(Record):
    destination: str
    """Empty for where the artifacts go."""
    mode: Literal["MOUNT", "MOUNT_CACHED", "COPY", "ARTIFACTS"]
    remote: Remote | None = None
    data: StorageSpec | None = None
    folder: str | None = None
    """Where the target puts it on the node. Without one, the agent sees to it."""
    sub_path: str | None = None
    host_path: str | None = None
    is_disk: bool = False
    read_only: bool = False
    has_uploads: bool = False
    is_privileged: bool = False
    """Its nodes must be, to mount it."""
    flags: tuple[str, ...] = ()
    """For rclone."""
    note: str = ""
    """What the plan says of it."""
    warnings: tuple[str, ...] = ()

    @property
    def writes(self) -> bool:
        return self.mode != "COPY" and not self.read_only

    @property
    def takes_fuse(self) -> bool:
        return self.mode in ("MOUNT", "MOUNT_CACHED") and self.remote is not None and not self.folder

    @property
    def takes_rclone(self) -> bool:
        return self.remote is not None and self.remote.kind in ("s3", "gcs", "azure") and not self.folder

    def but(self, **changes: object) -> "Mount":
        return self.model_copy(update=changes)

    def with_data(self, **changes: object) -> "Mount":
        assert self.data
        return self.but(data=self.data.model_copy(update=changes))

    def warning(self, message: str) -> "Mount":
        return self.but(warnings=(*self.warnings, message))

    def for_the_agent(self) -> dict[str, object]:
        """Without what may change while the mount stands."""
        return self.model_dump(mode="json", exclude={"data", "note", "warnings", "has_uploads"})


class StorageStatus(Record):
    """A bucket or a volume that the stack has, or is to have."""

    kind: Kind
    store: str
    name: str
    location: str
    """Its address, as a person would look for it."""
    persistent: bool
    place: str | None = None
    gigabytes: float | None = None
    """A volume's size, or what a bucket was seen to hold."""
    is_lower_bound: bool = False
    """The bucket holds more objects than were counted."""
    monthly_usd: float | None = None
    """None is unknown."""
    usd_per_gb_month: float | None = None
    access_mode: str | None = None

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"
