"""Lets a task's own role write to CloudWatch."""

from skyiac.graph import Resource
from skyiac.targets.aws import cloudwatch, names, policies
from skyiac.targets.log_stores.destination import Destination
from skyiac.targets.vm.order import InstanceRequest


def policy(order: InstanceRequest, role: Resource, arn: str, region: str) -> Resource:
    """A resource of its own, so that the plan shows it, and it can come and go under running nodes."""
    destination = Destination(store="aws", settings=order.log_store or {}, task=order.task, owner=order.owner)
    text = policies.document(*cloudwatch.statements(destination, arn, region))
    return Resource(
        type=names.ROLE_POLICY,
        name=f"{order.task}+logs",  # no task's name has a plus
        inputs={"name": "skyiac-logs", "role": role.inputs["name"], "policy": text},
        provider=role.provider,
        after=(*role.after, role.key),
        updatable=("policy",),
    )
