"""What a task's role may do in its buckets, and in no other."""

import re
from collections.abc import Mapping
from typing import Any

_TO_LIST = ["s3:GetBucketLocation", "s3:ListBucket"]
_TO_WRITE = ["s3:AbortMultipartUpload", "s3:DeleteObject", "s3:PutObject"]


def _literal(path: str) -> str:
    """A key may hold what a policy takes for a wildcard or a variable."""
    return re.sub(r"[*?]|\$(?=\{)", r"${\g<0>}", path)


def statements(arn: str, paths: Mapping[str, bool]) -> list[dict[str, Any]]:
    """`paths` are buckets or prefixes, and whether each is written."""
    buckets = sorted({f"{arn}:s3:::{path.partition('/')[0]}" for path in paths})

    def within(some: list[str]) -> list[str]:
        # A path may be one object as well as a prefix.
        return sorted(
            f"{arn}:s3:::{_literal(path)}{end}" for path in some for end in (("", "/*") if "/" in path else ("/*",))
        )

    wanted = [
        (_TO_LIST, buckets),
        (["s3:GetObject"], within(list(paths))),
        (_TO_WRITE, within([path for path in paths if paths[path]])),
    ]
    return [{"Effect": "Allow", "Action": actions, "Resource": resources} for actions, resources in wanted if resources]
