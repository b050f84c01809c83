"""The targets that this release has."""

from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.infra.aws.cloud import Aws
from skyiac.infra.gcp.cloud import Gcp
from skyiac.infra.kubernetes.target import KubernetesTarget
from skyiac.infra.local.target import LocalTarget
from skyiac.infra.machines.target import CloudTarget
from skyiac.infra.slurm.target import SlurmTarget
from skyiac.infra.ssh.target import SshTarget
from skyiac.infra.target import Pin, Target

_ALL: list[Target] = [
    LocalTarget(),
    KubernetesTarget(),
    SshTarget(),
    SlurmTarget(),
    CloudTarget(Aws()),
    CloudTarget(Gcp()),
]
TARGETS = {target.name: target for target in _ALL}


def target_of(resource_type: str) -> Target:
    for target in TARGETS.values():
        if resource_type.startswith(target.type_prefixes):
            return target
    raise SkyiacError(f"The state holds a {resource_type}, which this release does not know. Upgrade skyiac.")


def is_node(resource: Resource) -> bool:
    return resource.type in target_of(resource.type).node_types


def is_on_this_machine(pin: Pin) -> bool:
    return TARGETS[pin.placement.infra].runs_on_this_machine


def can_stop(pin: Pin) -> bool:
    """Whether the pin's nodes can be stopped and keep their disks. Makes no network call, and takes a fallback too."""
    target = TARGETS[pin.placement.infra]
    return target.can_stop and not (target.market and target.market.why_no_stop(pin))
