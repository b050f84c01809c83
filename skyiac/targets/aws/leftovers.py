"""Finds and deletes, by its exact name, what an interrupted apply made beside the instances."""

import json

from skyiac.graph import Resource
from skyiac.targets.aws import names, policies
from skyiac.targets.aws.api import filters
from skyiac.targets.aws.live import api_for, objects
from skyiac.targets.vm.cloud import Access

_ABSENT = (
    *("NoSuchEntity", "404", "NoSuchBucket", "InvalidKeyPair.NotFound", "InvalidPlacementGroup.Unknown"),
    "InvalidLaunchTemplateName.NotFoundException",
)
_IN_EC2 = {
    names.KEY_PAIR: ("key_pair", "KeyName", "KeyPairs"),
    names.PLACEMENT_GROUP: ("placement_group", "GroupName", "PlacementGroups"),
    names.LAUNCH_TEMPLATE: ("launch_template", "LaunchTemplateName", "LaunchTemplates"),
}
"""The noun in the calls, the argument that names one, and the key of the answer."""


def _name(resource: Resource) -> str:
    return str(resource.inputs.get("name") or resource.inputs.get("keyName") or resource.inputs["bucket"])


def _groups(access: Access, name: str) -> list[str]:
    found = api_for(access).call("ec2", "describe_security_groups", Filters=filters(group_name=name))
    return [group["GroupId"] for group in found["SecurityGroups"]]


def exists(access: Access, resource: Resource) -> bool:
    if resource.type == names.VOLUME_ATTACHMENT:
        return False
    call, name = api_for(access).call, _name(resource)
    if resource.type in _IN_EC2:
        noun, argument, key = _IN_EC2[resource.type]
        return bool(call("ec2", f"describe_{noun}s", absent=_ABSENT, **{f"{argument}s": [name]}).get(key))
    match resource.type:
        case names.SECURITY_GROUP:
            return bool(_groups(access, name))
        case names.BUCKET:
            return bool(call("s3", "head_bucket", Bucket=name, absent=_ABSENT))
        case names.ROLE:
            return bool(call("iam", "get_role", RoleName=name, absent=_ABSENT))
        case names.ROLE_POLICY:
            return bool(
                call("iam", "get_role_policy", RoleName=resource.inputs["role"], PolicyName=name, absent=_ABSENT)
            )
        case names.INSTANCE_PROFILE:
            return bool(call("iam", "get_instance_profile", InstanceProfileName=name, absent=_ABSENT))
    return False


def delete(access: Access, resource: Resource) -> None:
    call, name = api_for(access).call, _name(resource)
    if resource.type in _IN_EC2:
        noun, argument, _ = _IN_EC2[resource.type]
        call("ec2", f"delete_{noun}", absent=_ABSENT, **{argument: name})
    match resource.type:
        case names.SECURITY_GROUP:
            for group in _groups(access, name):
                call("ec2", "delete_security_group", GroupId=group)
        case names.BUCKET:
            for key in objects({**access, "bucket": name}, ""):
                call("s3", "delete_object", Bucket=name, Key=key)
            call("s3", "delete_bucket", Bucket=name, absent=_ABSENT)
        case names.ROLE:
            call("iam", "delete_role", RoleName=name, absent=_ABSENT)
        case names.ROLE_POLICY:
            call("iam", "delete_role_policy", RoleName=resource.inputs["role"], PolicyName=name, absent=_ABSENT)
        case names.INSTANCE_PROFILE:
            role = resource.inputs["role"]
            call("iam", "remove_role_from_instance_profile", InstanceProfileName=name, RoleName=role, absent=_ABSENT)
            call("iam", "delete_instance_profile", InstanceProfileName=name, absent=_ABSENT)


def delete_policy(policy: Resource) -> list[str]:
    """Returns its name if it was there. One that a role still carries is left to the engine."""
    assert policy.provider
    [account], region = json.loads(policy.provider["allowedAccountIds"]), policy.provider["region"]
    arn = f"{policies.partition_of(region)}:iam::{account}:policy/{_name(policy)}"
    call = api_for({"region": region, "account": account}).call
    return [_name(policy)] if call("iam", "delete_policy", PolicyArn=arn, absent=(*_ABSENT, "DeleteConflict")) else []
