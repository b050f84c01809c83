"""The section `config.gcp`."""

from skyiac.spec.models.base import Count, Model
from skyiac.targets.vm.config import CloudConfig


class ManagedInstanceGroup(Model):
    run_duration: Count
    """Seconds."""
    provision_timeout: Count = 900


class GcpConfig(CloudConfig):
    project_id: str | None = None
    """By default that of your credentials."""
    managed_instance_group: ManagedInstanceGroup | None = None
    enable_gvnic: bool = False
    enable_gpu_direct: bool = False
    placement_policy: str | None = None
    force_enable_external_ips: bool = False
