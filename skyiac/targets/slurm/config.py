"""The section `config.slurm`."""

from typing import Annotated, Any

from skyiac.spec.models.base import Integer, Model, Texts, one_of, short_for
from skyiac.spec.models.config import Pricing, Quota, either
from skyiac.spec.models.host_pools import HostName

SbatchValue = Annotated[
    Any, either("text, a number, true or false", str | float | bool | None, str, int, float, type(None))
]


class SlurmPartition(Model):
    sbatch_options: dict[str, SbatchValue] = {}
    """By long name: {constraint: ib, exclusive: true}."""
    quota: Quota | None = None
    """`queue` is the QOS."""
    pricing: Pricing | None = None


class ContainerMount(Model):
    host_path: str
    mode: Annotated[str, one_of("ro", "rw")] = "ro"


class SlurmCluster(SlurmPartition):
    cpu_partition: str | None = None
    gpu_partition_map: dict[str, Texts] = {}
    """By GPU, for partitions whose GRES has no type."""
    provision_timeout: Integer | None = None
    """Seconds in the queue, after which an attached `up` gives up; negative for no limit."""
    containers: Annotated[str, one_of("pyxis", "apptainer")] | None = None
    """By default whichever the site has."""
    container_mounts: dict[str, Annotated[ContainerMount, short_for(ContainerMount, "host_path", str)]] = {}
    """By path in the container."""
    submit_as_user: bool = False
    username_map: dict[str, str] = {}


class SlurmClusterConfig(SlurmCluster):
    host: HostName | None = None
    """The login node, as your own SSH config knows it."""
    workdir: str | None = None
    """A folder that all nodes share. By default your home."""
    tmpdir: str | None = None
    partition_configs: dict[str, SlurmPartition] = {}


class SlurmConfig(SlurmCluster):
    allowed_clusters: Texts = ()
    cluster_configs: dict[str, SlurmClusterConfig] = {}
