"""The most that the role of any of a stack's tasks can do, whatever policy a controller writes for it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.targets.api.placement import Shared
from skyiac.targets.aws import cloudwatch, grants, names, policies
from skyiac.targets.aws.policies import Statement, allow
from skyiac.targets.log_stores.destination import Destination
from skyiac.targets.vm.names import OWNER, label
from skyiac.targets.vm.order import InstanceRequest

_LONGEST = 6144


def boundary(owner: str, role: Resource, orders: Sequence[InstanceRequest], at_work: Sequence[Resource]) -> Shared:
    """`role` is any that carries it. A job that is under way keeps its buckets, though its task may have changed."""
    assert role.provider
    arn = policies.partition_of(role.provider["region"])
    wanted = [one for order in orders if not order.identity for one in _of_a_task(order, arn)]
    given = (json.loads(one.inputs["policy"]) for one in at_work if one.type == names.ROLE_POLICY)
    wanted += [one for policy in given for one in policy["Statement"] if "Condition" not in one]
    wanted += allow("s3", "PutObject", [f"{arn}:s3:::{policies.bucket_prefix(owner)}*/*"])
    ours = {f"aws:ResourceTag/{OWNER}": label(owner)}
    ending = allow("ec2", "TerminateInstances", [f"{arn}:ec2:*:*:instance/*"], StringEquals=ours)
    texts = (policies.document(*ending, *_merged(wanted, whole_buckets=is_short)) for is_short in (False, True))
    if not (text := next((one for one in texts if len(one) <= _LONGEST), None)):
        raise SkyiacError("the tasks use more buckets than one permissions boundary can name.")
    # IAM has no regions, and a provider that followed the tasks would have the policy replaced.
    home = "us-east-1" if arn == "arn:aws" else "us-gov-west-1"
    policy = Resource(
        type=names.POLICY,
        name="identity/boundary",  # no task's name has a slash
        inputs={"name": policies.boundary_name(owner), "policy": text, "tags": {OWNER: label(owner)}},
        provider={"region": home, "allowedAccountIds": role.provider["allowedAccountIds"]},
        updatable=("policy",),
    )
    summary = "keeps the tasks' roles to the stack's own machines, buckets and logs"
    return Shared(name="identity:boundary", summary=summary, resources=(policy,))


def _of_a_task(order: InstanceRequest, arn: str) -> Iterator[Statement]:
    # Each task has a prefix of its own in the bucket for artifacts, and a sweep has too many to list.
    own = {one.remote.bucket for one in order.mounts if one.remote and one.data and one.data.is_own}
    for path, is_written in order.grants.items():
        bucket = path.partition("/")[0]
        yield from grants.statements(arn, {bucket if bucket in own else path: is_written})
    if order.earlier_bucket:
        yield from allow("s3", "PutObject", [f"{arn}:s3:::{order.earlier_bucket}/*"])
    if order.log_store is not None:
        one = Destination(store="aws", settings=order.log_store, task=order.task, owner=order.owner)
        yield from cloudwatch.statements(one, arn, "*", for_all_tasks=True)


def _merged(statements: Iterable[Statement], *, whole_buckets: bool) -> list[Statement]:
    by_actions: dict[tuple[str, ...], set[str]] = {}
    for one in statements:
        resources = _listed(one["Resource"])
        if whole_buckets:
            resources = [f"{it.partition('/')[0]}/*" if ":s3:::" in it and "/" in it else it for it in resources]
        by_actions.setdefault(tuple(sorted(_listed(one["Action"]))), set()).update(resources)
    return [
        {"Effect": "Allow", "Action": list(actions), "Resource": _widest(resources)}
        for actions, resources in sorted(by_actions.items())
    ]


def _widest(patterns: set[str]) -> list[str]:
    wild = [one for one in patterns if "*" in one]
    return sorted(one for one in patterns if not any(other != one and fnmatchcase(one, other) for other in wild))


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
