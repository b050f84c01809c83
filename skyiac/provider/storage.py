"""Storage that no Pulumi provider makes: a folder on this machine, and a bucket in an S3-compatible store."""

import json
import os

from skyiac.provider import KEYS_VARIABLE
from skyiac.provider.records import Note, Properties
from skyiac.targets.hosts.on_node import data_folder
from skyiac.targets.local import storage


class Folder(Note):
    replaced_by: tuple[str, ...] = ("folder",)

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        return inputs["folder"], storage.create(inputs)

    def read(self, state: Properties) -> Properties | None:
        return state if storage.is_there(state) else None

    def delete(self, state: Properties) -> None:
        data_folder.delete(state["folder"], state["owner"])


class CompatibleBucket(Note):
    replaced_by: tuple[str, ...] = ("bucket", "endpoint")

    def create(self, inputs: Properties) -> tuple[str, Properties]:
        from skyiac.targets.aws.buckets import create_compatible

        create_compatible(inputs, _keys())
        return inputs["bucket"], inputs

    def delete(self, state: Properties) -> None:
        from skyiac.targets.aws.buckets import delete_compatible

        delete_compatible(state, _keys())


def _keys() -> dict[str, str]:
    return dict(json.loads(os.environ.get(KEYS_VARIABLE, "{}")) or os.environ)
