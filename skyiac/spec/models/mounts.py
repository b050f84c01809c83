"""Files, buckets and volumes that a task wants on its nodes."""

import posixpath
import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from skyiac.errors import did_you_mean
from skyiac.spec.models.base import Count, Model, Texts, one_of
from skyiac.spec.models.resources import DiskTier
from skyiac.spec.models.units import DiskSize
from skyiac.spec.skypilot_names import VOLUME_TYPES

WORKDIR = "~/sky_workdir"
_SCHEMES = ("s3", "gs", "r2", "cos", "oci", "nebius", "cw", "vastdata", "hf", "https", "http")
_STORES = ("s3", "gcs", "azure", "r2", "ibm", "oci", "nebius", "coreweave", "vastdata", "hf", "volume")
_ACCESS_MODES = ("ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany", "ReadOnlyMany")

_PRESETS = ("MODEL_CHECKPOINT_RO", "MODEL_CHECKPOINT_RW", "DATASET_RO", "DATASET_RW")


def is_url(source: str) -> bool:
    return re.match(r"\w+://", source) is not None


def check_source(source: str) -> None:
    scheme = source.partition("://")[0]
    if is_url(source) and scheme not in _SCHEMES:
        advice = did_you_mean(scheme, _SCHEMES) or f" Use one of {', '.join(_SCHEMES)}."
        raise ValueError(f"{scheme}:// is not a known kind of source.{advice}")


def destination(written: str) -> str:
    """Normalizes a path on a node to `/...`, `~` or `~/...`. A relative path starts at the workdir."""
    if written.startswith("/"):
        return posixpath.normpath("/" + written.lstrip("/"))
    in_home = written == "~" or written.startswith("~/")
    relative = posixpath.normpath(written[1:].lstrip("/") if in_home else f"sky_workdir/{written}")
    if relative.split("/")[0] == "..":
        raise ValueError("leads out of the node's home folder. Write an absolute path instead.")
    return "~" if relative == "." else f"~/{relative}"


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character, which no path or argument can. Remove it.")
    return text


Argument = Annotated[str, AfterValidator(_without_nul)]


class GitWorkdir(Model):
    url: Argument
    ref: Argument | None = None


class MountOptions(Model):
    read_only: bool = False
    hf_mount_args: Texts = ()


class CacheOptions(Model):
    read_only: bool = False
    transfers: Count | None = None
    buffer_size: str | None = None
    vfs_cache_max_size: str | None = None
    vfs_cache_max_age: str | None = None
    vfs_read_ahead: str | None = None
    vfs_read_chunk_size: str | None = None
    vfs_read_chunk_streams: Count | None = None
    vfs_write_back: str | None = None


class StorageConfig(Model):
    mount: MountOptions | None = None
    mount_cached: CacheOptions | None = None
    # The remaining fields are for `store: volume`, the older form of a GCP disk.
    disk_size: DiskSize | None = None
    disk_tier: DiskTier | None = None
    storage_type: str | None = None
    attach_mode: str | None = None


class Storage(Model):
    """A bucket: an existing one (`source: s3://...`) or one to create (`name`)."""

    name: str | None = None
    source: Texts = ()
    store: Annotated[str, one_of(*_STORES)] | None = None
    mode: Annotated[str, one_of("MOUNT", "COPY", "MOUNT_CACHED")] = "MOUNT"
    persistent: bool = True
    type: Annotated[str, one_of(*_PRESETS)] | None = None
    config: StorageConfig | None = None

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        for source in self.source:
            check_source(source)
        if self.name and any(map(is_url, self.source)):
            raise ValueError("has a 'name', but its 'source' is an existing bucket. Remove one of the two.")
        if any(map(is_url, self.source)) and self.source[1:]:
            raise ValueError("lists a bucket beside other sources. Give each bucket an entry of its own.")
        if self.type and self.mode != "MOUNT_CACHED":
            raise ValueError("'type' is for mode: MOUNT_CACHED only. Set that mode, or remove 'type'.")
        base_names = [posixpath.basename(source.rstrip("/")) for source in self.source]
        if len(set(base_names)) < len(base_names):
            raise ValueError("two sources have the same base name and would overwrite each other. Rename one.")
        return self


class VolumeConfig(Model):
    storage_class_name: str | None = None
    access_mode: Annotated[str, one_of(*_ACCESS_MODES)] | None = None
    namespace: str | None = None
    host_path: Argument | None = None
    cleanup_on_deletion: bool = False
    disk_tier: DiskTier | None = None


class DeclaredVolume(Model):
    """A volume of a stack, which its tasks mount by name."""

    size: DiskSize | None = None
    """The volume's size. A volume with no size must exist already."""
    type: Annotated[str, one_of(*VOLUME_TYPES)] | None = None
    labels: dict[str, str] = {}
    config: VolumeConfig | None = None
    use_existing: bool = False


class Volume(DeclaredVolume):
    """A volume that a task mounts: a persistent one, a temporary one, or a folder of the host.

    A persistent volume has a `name`, and a `size` if it is to be created. A temporary volume has only a `size`, and is
    deleted with the nodes. A folder of the host has a `host_path`.
    """

    name: str | None = None
    sub_path: Argument | None = None
    host_path: Argument | None = None

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if self.sub_path and (self.sub_path.startswith("/") or ".." in self.sub_path.split("/")):
            raise ValueError("has a 'sub_path' that leads out of the volume. Write a relative one, as runs/7.")
        if not (self.name or self.size or self.host_path or (self.config and self.config.host_path)):
            raise ValueError("needs a 'name', a 'size' or a 'host_path'.")
        return self
