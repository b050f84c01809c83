"""SkyPilot's spellings for particular clouds. This is the one file outside the targets' folders that names them.

A task file must parse as it does in SkyPilot, whether or not skyiac has a target for the cloud that it names.
"""

CLOUDS = (
    *("local", "aws", "gcp", "kubernetes", "ssh", "slurm", "azure", "ibm", "lambda", "scp", "oci", "runpod"),
    *("vast", "vsphere", "cudo", "fluidstack", "paperspace", "primeintellect", "do", "nebius", "hyperbolic"),
    *("seeweb", "shadeform", "yotta", "mithril", "verda"),
)
INFRA_EXAMPLES = "local, k8s/CONTEXT, aws or aws/REGION/ZONE"

WITHOUT_ZONES = ("kubernetes", "ssh")
"""All that follows the first slash of `infra` is the region. A Kubernetes context is often an ARN, with slashes."""
REGION_PREFIXES = {"ssh": "ssh-"}
"""SkyPilot's own name for an SSH pool has a prefix, which `region` includes and `infra` leaves out."""
WITH_CONTAINER_IMAGES = ("kubernetes",)
"""Every `image_id` is a container image, with or without `docker:`."""
WITH_ZERO_MEMORY = {"slurm": "Slurm"}
"""These take `memory: 0`."""

UNCHECKED_SECTIONS = ("azure", "vast")
"""A task's `config` may have these sections, with any keys, although no target reads them."""

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
POD_ONLY_SETTINGS = ("pod_config", "kueue", "quota", "dws")
POD_SECTION, POD_PLATFORM = "kubernetes", "Kubernetes"
"""That label, or one of those settings in this section, keeps a task that names no `infra` on this platform."""

HOST_PATH_VOLUME = "k8s-hostpath"
VOLUME_TYPES = ("k8s-pvc", HOST_PATH_VOLUME, "runpod-network-volume")


def cloud_of_tpu(accelerator: str) -> str:
    """The cloud that a TPU's name implies in a task that names none."""
    return "kubernetes" if accelerator.endswith(("slice", "device")) else "gcp"
