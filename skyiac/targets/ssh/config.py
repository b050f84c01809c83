"""The section `config.ssh`."""

from skyiac.spec.config import PodSettings, Pricing
from skyiac.spec.model import Texts
from skyiac.spec.pools import Pool


class SshContext(PodSettings):
    pricing: Pricing | None = None
    exclusive: bool = False
    """Claim whole hosts, and not just the GPUs, CPUs and memory that the task names."""
    allow_sudo: bool = False


class SshConfig(SshContext):
    pools: dict[str, Pool] = {}
    """Beside those of ~/.sky/ssh_node_pools.yaml, and in their form."""
    allowed_node_pools: Texts = ()
    context_configs: dict[str, SshContext] = {}
    """By pool."""
