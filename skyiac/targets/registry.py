"""The targets that this release has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.targets.api.target import PinnedPlacement, Shared, Target
from skyiac.targets.aws.cloud import Aws
from skyiac.targets.gcp.cloud import Gcp
from skyiac.targets.kubernetes.target import KubernetesTarget
from skyiac.targets.local.target import LocalTarget
from skyiac.targets.slurm.target import SlurmTarget
from skyiac.targets.ssh.target import SshTarget
from skyiac.targets.vm.target import CloudTarget

if TYPE_CHECKING:
    from skyiac.spec.load import Loaded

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


def is_on_this_machine(pin: PinnedPlacement) -> bool:
    return TARGETS[pin.placement.infra].runs_on_this_machine


def can_stop(pin: PinnedPlacement) -> bool:
    """Whether the pin's nodes can be stopped and keep their disks. Makes no network call, and takes a fallback too."""
    power = TARGETS[pin.placement.infra].power
    return power is not None and not power.why_no_stop(pin)


def targets_on_this_machine() -> list[Target]:
    return [target for target in TARGETS.values() if target.runs_on_this_machine]


def shared_resources(
    stack: Loaded, owner: str, before: Sequence[Shared], resources: Sequence[Resource], *, offline: bool
) -> list[Shared]:
    """What a stack's tasks share, on every target."""
    return [
        shared
        for target in TARGETS.values()
        for shared in target.shared(stack, owner, before, resources, offline=offline)
    ]
