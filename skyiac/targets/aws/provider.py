"""The resource `skyiac:aws:CompatibleBucket`: a bucket in a store that speaks S3's protocol."""

import json
import os

from skyiac.targets.api.provider import KEYS_VARIABLE, Properties, ResourceHandler
from skyiac.targets.aws.buckets import create_compatible, delete_compatible


class CompatibleBucket(ResourceHandler):
    replaced_by: tuple[str, ...] = ("bucket", "endpoint")

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        create_compatible(inputs, _keys())
        return inputs["bucket"], inputs

    def delete(self, state: Properties) -> None:
        delete_compatible(state, _keys())


def _keys() -> dict[str, str]:
    return dict(json.loads(os.environ.get(KEYS_VARIABLE, "{}")) or os.environ)
