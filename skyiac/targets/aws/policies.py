"""The text of IAM policies, and the names by which they know a stack's things."""

import json
from collections.abc import Iterable
from typing import Any

from skyiac.names import digest

Statement = dict[str, Any]


def partition_of(region: str) -> str:
    """As every ARN begins there."""
    return "arn:aws-us-gov" if region.startswith("us-gov") else "arn:aws"


def role_prefix(owner: str) -> str:
    """Of the roles and profiles that a controller may make. No other name of skyiac's has an underscore."""
    return f"sky-{digest(owner)[:12]}_"


def bucket_prefix(owner: str) -> str:
    return f"skyiac-nodes-{digest(owner)[:12]}-"


def boundary_name(owner: str) -> str:
    return f"{role_prefix(owner)}boundary"


def boundary_arn(arn: str, account: str, owner: str) -> str:
    return f"{arn}:iam::{account}:policy/{boundary_name(owner)}"


def allow(service: str, actions: str, resources: Iterable[str], **conditions: dict[str, Any]) -> list[Statement]:
    """`actions` are apart by spaces, and `conditions` by operator. With no resource there is no statement."""
    statement = {"Effect": "Allow", "Action": [f"{service}:{one}" for one in actions.split()]}
    listed = sorted(set(resources))
    return [statement | {"Resource": listed} | ({"Condition": conditions} if conditions else {})] * bool(listed)


def document(*statements: Statement) -> str:
    """In the form in which the provider gives it back."""
    return json.dumps({"Statement": statements, "Version": "2012-10-17"}, sort_keys=True, separators=(",", ":"))
