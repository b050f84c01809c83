"""The section `config.ssh`."""

from skyiac.spec.models.base import Texts
from skyiac.spec.models.config import PodSettings, Pricing
from skyiac.spec.models.host_pools import HostPool


class SshContext(PodSettings):
    pricing: Pricing | None = None
    exclusive: bool = False
    """Claim whole hosts, and not just the GPUs, CPUs and memory that the task names."""
    allow_sudo: bool = False


class SshConfig(SshContext):
    pools: dict[str, HostPool] = {}
    """Beside those of ~/.sky/ssh_node_pools.yaml, and in their form."""
    allowed_node_pools: Texts = ()
    context_configs: dict[str, SshContext] = {}
    """By pool."""
