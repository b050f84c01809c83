"""SkyPilot's configuration sections, and `local`, which is skyiac's own."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from skyiac.spec.location import Cloud
from skyiac.spec.log_history import LogHistory
from skyiac.spec.model import Anything, Count, Integer, Model, Texts, as_list, one_of, quoted, read_with, short_for
from skyiac.spec.mounts import VolumeConfig
from skyiac.spec.pools import HostName, Pool
from skyiac.spec.units import DiskSize, Minutes

HOOK_EVENTS = ("stop", "preemption", "down")
SERVER_SECTIONS = ("jobs", "serve", "admin_policy", "api_server", "workspaces", "active_workspace", "rbac")
"""They configure SkyPilot's server and controllers, and mean nothing here."""
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
POD_ONLY_SETTINGS = ("pod_config", "kueue", "quota", "dws")
"""Like that label, they keep a task that names no infra on Kubernetes."""


def _either(description: str, accepts: Any, *types: type) -> Any:
    """A check with one plain message, for a value that may have several shapes."""

    def check(value: object) -> object:
        if not isinstance(value, types):
            raise ValueError(f"must be {description}.")
        return value

    return read_with(check, accepts)


Price = Annotated[float, Field(ge=0)]
ByRegion = Annotated[Any, _either("text, or a map by region", str | dict[str, str | None], str, dict)]
ByCluster = Annotated[
    Any, _either("text, or a list of {NAME-PATTERN: VALUE}", str | list[dict[str, str]] | Anything, str, list, dict)
]
SbatchValue = Annotated[
    Any, _either("text, a number, true or false", str | float | bool | None, str, int, float, type(None))
]


class Hook(Model):
    run: str
    events: Annotated[tuple[Annotated[str, one_of(*HOOK_EVENTS)], ...], read_with(as_list, list[str])] = HOOK_EVENTS
    timeout: Count = 3600
    """Seconds."""


class Local(Model):
    allow_sudo: bool = False
    """Let scripts use sudo on this machine."""
    python: str | None = None
    """The interpreter (3.8 or newer) behind each node's environment. By default, skyiac's own."""


def _read_ranges(value: object) -> object:
    from ipaddress import IPv4Network

    ranges = []
    for written in value if isinstance(value, list) else [value]:
        try:
            ranges.append(str(IPv4Network(str(written).strip())))
        except ValueError:
            raise ValueError(f"{quoted(written)} is not an IPv4 range. Write 203.0.113.0/24, or one address.") from None
    if not ranges:
        raise ValueError("is empty, so nobody could connect. List a range, or remove it.")
    return ranges


Ranges = Annotated[tuple[str, ...], read_with(_read_ranges, str | list[str])]


class VirtualMachines(Model):
    source_ranges: Ranges | None = None
    """Publishes the task's ports to these ranges, and narrows SSH to them."""
    ssh_source_ranges: Ranges | None = None
    """Who may reach SSH. By default `source_ranges`, or else anyone."""
    vpc_name: str | None = None
    subnet_names: Texts = ()
    use_internal_ips: bool = False
    ssh_proxy_command: ByRegion = None
    labels: dict[str, str] = {}
    prioritize_reservations: bool = False
    specific_reservations: Texts = ()
    remote_identity: ByCluster = None


class Aws(VirtualMachines):
    vpc_names: Texts = ()
    security_group_name: ByCluster = None
    use_ssm: bool = False
    ssh_user: str | None = None
    disk_encrypted: bool | None = None
    enforce_tags: Any = None
    post_provision_runcmd: Any = None


class ManagedInstanceGroup(Model):
    run_duration: Count
    """Seconds."""
    provision_timeout: Count = 900


class Gcp(VirtualMachines):
    project_id: str | None = None
    """By default that of your credentials."""
    managed_instance_group: ManagedInstanceGroup | None = None
    enable_gvnic: bool = False
    enable_gpu_direct: bool = False
    placement_policy: str | None = None
    force_enable_external_ips: bool = False


class Kueue(Model):
    local_queue_name: str | None = None
    admission_timeout: Integer = -1
    """Seconds in the queue, after which an attached `up` gives up; negative for no limit."""


class Quota(Model):
    queue: str | None = None
    account: str | None = None


class Dws(Model):
    enabled: bool = False
    max_run_duration: Minutes | None = None


class _Pods(Model):
    pod_config: Anything = {}
    custom_metadata: Anything = {}
    provision_timeout: Integer | None = None
    """Seconds from admission until every pod has a node; negative for no limit."""


class Pricing(Model):
    """US dollars an hour."""

    cpu: Price = 0
    memory: Price = 0
    """For each GB."""
    accelerators: dict[str, Price] = {}

    def hourly(self, cpus: float, memory_gb: float, gpus: Mapping[str, float]) -> float | None:
        """As in SkyPilot, the accelerators' price stands for the whole node."""
        by_name = {name.lower(): price for name, price in self.accelerators.items()}
        for name, count in gpus.items():
            return round(by_name[name.lower()] * count, 4) if name.lower() in by_name else None
        return round(self.cpu * cpus + self.memory * memory_gb, 4)


class AllowedNodes(Model):
    """A node that matches any one of these may be used."""

    label_selector: dict[str, str] = {}
    names: Texts = ()
    ips: Texts = ()


class KubernetesContext(_Pods):
    default_image: str | None = None
    """For tasks with no `image_id`."""
    default_gpu_image: str | None = None
    """The same for tasks with GPUs. Without it, a `default_image` that is given serves them too."""
    keep_outcome: bool | None = None
    """Hold the head pod's record until skyiac has read it, even if its node goes. By default, with an autoscaler."""
    kueue: Kueue | None = None
    quota: Quota | None = None
    dws: Dws | None = None
    remote_identity: ByCluster = None
    enable_docker: Annotated[
        Any, _either("true, false, ALL, BUILD or {mode, cache_volume}", bool | str | Anything, bool, str, dict)
    ] = False
    set_pod_resource_limits: Annotated[Any, _either("true, false or a factor", bool | float, int, float)] = False
    namespace: str | None = None
    autoscaler: Annotated[str, one_of("gke", "karpenter", "coreweave", "nebius", "generic")] | None = None
    # Only a value that is given counts. The stand-in is what stored placements leave out of their digest.
    ports: Annotated[str, one_of("loadbalancer", "ingress", "podip")] = "loadbalancer"
    """How the task's ports are published. Without it they are private."""
    networking: str | None = None
    allowed_nodes: AllowedNodes | None = None
    fuse: Annotated[str, one_of("csi", "privileged")] = "csi"
    """How pods mount buckets. With privileged, a pod runs rclone itself where no CSI driver will do."""
    auto_mounts: Any = None
    rdma: Any = None
    pricing: Pricing | None = None
    apt_mirrors: Texts = ()
    post_provision_runcmd: Any = None
    high_availability: Anything = {}


class Kubernetes(KubernetesContext):
    allowed_contexts: Texts = ()
    context_configs: dict[str, KubernetesContext] = {}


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


class SlurmMounts(SlurmCluster):
    host: HostName | None = None
    """The login node, as your own SSH config knows it."""
    workdir: str | None = None
    """A folder that all nodes share. By default your home."""
    tmpdir: str | None = None
    partition_configs: dict[str, SlurmPartition] = {}


class Slurm(SlurmCluster):
    allowed_clusters: Texts = ()
    cluster_configs: dict[str, SlurmMounts] = {}


class SshContext(_Pods):
    pricing: Pricing | None = None
    exclusive: bool = False
    """Claim whole hosts, and not just the GPUs, CPUs and memory that the task names."""
    allow_sudo: bool = False


class Ssh(SshContext):
    pools: dict[str, Pool] = {}
    """Beside those of ~/.sky/ssh_node_pools.yaml, and in their form."""
    allowed_node_pools: Texts = ()
    context_configs: dict[str, SshContext] = {}
    """By pool."""


class GcpLogs(Model):
    project_id: str | None = None
    credentials_file: str | None = None
    additional_labels: dict[str, str] = {}


class AwsLogs(Model):
    region: str | None = None
    credentials_file: str | None = None
    log_group_name: str | None = None
    log_stream_prefix: str | None = None
    auto_create_group: bool = True
    additional_tags: dict[str, str] = {}


class Logs(Model):
    store: Annotated[str, one_of("gcp", "aws")]
    gcp: GcpLogs | None = None
    aws: AwsLogs | None = None
    collector: str | None = None
    """The path of an otelcol-contrib on the nodes. By default the head fetches one."""


def _endpoint(url: str) -> str:
    if not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s?#]*)?", url):
        raise ValueError("is not an address. Write https://HOST, with no login in it.")
    return url.rstrip("/")


Endpoint = Annotated[str, AfterValidator(_endpoint)]


class Endpoints(Model):
    """Where each store answers. With one for s3, that is an S3-compatible server such as MinIO."""

    s3: Endpoint | None = None
    gcs: Endpoint | None = None
    r2: Endpoint | None = None
    nebius: Endpoint | None = None
    coreweave: Endpoint | None = None
    vastdata: Endpoint | None = None
    ibm: Endpoint | None = None
    oci: Endpoint | None = None
    azure: Endpoint | None = None
    hf: Endpoint | None = None


class Claim(VolumeConfig):
    size: DiskSize = 100


class StorageSettings(Model):
    endpoints: Endpoints | None = None
    bucket: str | None = None
    """An existing bucket or prefix, for artifacts and for uploads that are too large to wait in a queue."""
    drain_timeout: Minutes = 60
    """How long uploads and artifacts may take, once a job has ended or its nodes are to go."""
    claim: Claim | None = None
    """What stands in for a bucket on a cluster with no cloud behind it."""


class Docker(Model):
    run_options: Texts = ()


class NvidiaGpus(Model):
    disable_ecc: bool = False


class Provision(Model):
    ssh_timeout: Count | None = None
    install_conda: bool = False
    """Install conda on the nodes even when no script seems to call it."""


class Config(Model):
    allowed_clouds: tuple[Cloud, ...] | None = None
    hooks: Annotated[tuple[Hook, ...], Field(max_length=32)] = ()
    """Scripts that run on every node before it stops or is deleted."""
    local: Local | None = None
    aws: Aws | None = None
    gcp: Gcp | None = None
    kubernetes: Kubernetes | None = None
    slurm: Slurm | None = None
    ssh: Ssh | None = None
    logs: Logs | None = None
    storage: StorageSettings | None = None
    log_history: LogHistory | None = None
    docker: Docker | None = None
    nvidia_gpus: NvidiaGpus | None = None
    provision: Provision | None = None
    azure: Anything = {}
    vast: Anything = {}
    jobs: Any = None
    serve: Any = None
    admin_policy: Any = None
    api_server: Any = None
    workspaces: Any = None
    active_workspace: Any = None
    rbac: Any = None
