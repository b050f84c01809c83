"""Buckets on S3, and in the stores that speak its protocol."""

import json
import os
from collections.abc import Mapping
from typing import Any

from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.storage.model import Remote, StorageSpec, StorageStatus
from skyiac.targets.api.storage import MOST_COUNTED, Purpose, Sight
from skyiac.targets.aws import lookups, names
from skyiac.targets.aws.api import Api, Guest, RefusedError
from skyiac.targets.vm.cloud import LoginError
from skyiac.targets.vm.finder import LookupCache
from skyiac.targets.vm.names import NOT_LOOKED_UP, data_tags

_USD_A_GB_MONTH = 0.023
_REGION = "us-east-1"
"""S3 sends a request on to the bucket's own."""


def provider_in(region: str, purpose: Purpose) -> dict[str, str]:
    account = LookupCache("aws", lookups, {}, offline=purpose.offline)("account", otherwise=NOT_LOOKED_UP)
    return {"region": region, "allowedAccountIds": json.dumps([account])}


def api_of(resource: Resource) -> "Api":
    if resource.provider is None:
        return _as_guest(resource.inputs["endpoint"], resource.inputs["keys"], os.environ)
    [account] = json.loads(resource.provider["allowedAccountIds"])
    return Api(resource.provider["region"], account)


def _as_guest(endpoint: str | None, names_of_keys: Any, given: Mapping[str, str]) -> "Api":
    if missing := [name for name in names_of_keys if not given.get(name)]:
        raise SkyiacError(f"The store at {endpoint} takes {' and '.join(missing)}. Set that in the environment.")
    token = [name.replace("ACCESS_KEY_ID", "SESSION_TOKEN") for name in names_of_keys[:1]]
    return Api(_REGION, guest=Guest(endpoint, tuple(filter(None, map(given.get, (*names_of_keys, *token))))))


class S3:
    def compile(self, data: StorageSpec, purpose: Purpose) -> list[Resource]:
        remote, name = purpose.remote, data.resource_name
        if remote and remote.endpoint:
            facts = {
                "endpoint": remote.endpoint,
                "keys": list(remote.keys),
                "url": f"{remote.url.split('/')[0]}//{data.name}",
            }
            inputs = {"owner": purpose.owner, "bucket": data.name, **facts}
            return [Resource(type=names.COMPATIBLE_BUCKET, name=name, inputs=inputs)]
        is_beside_the_nodes = purpose.placement.infra == "aws"
        region = purpose.placement.region if is_beside_the_nodes else os.environ.get("AWS_REGION")
        provider = provider_in(region or _REGION, purpose)
        bucket = Resource(
            type=names.BUCKET,
            name=name,
            inputs={"bucket": data.name, "forceDestroy": True, "tags": data_tags(data, purpose.owner)},
            provider=provider,
            updatable=(),
        )
        private = dict.fromkeys(
            ("blockPublicAcls", "blockPublicPolicy", "ignorePublicAcls", "restrictPublicBuckets"), True
        )
        encrypted = {"rules": [{"applyServerSideEncryptionByDefault": {"sseAlgorithm": "AES256"}}]}
        return [
            bucket,
            *(
                Resource(
                    type=kind,
                    name=f"{name}/{role}",
                    inputs={"bucket": data.name, **settings},
                    provider=provider,
                    after=(bucket.key,),
                    updatable=(),
                )
                for kind, role, settings in (
                    (names.BUCKET_PRIVACY, "private", private),
                    (names.BUCKET_ENCRYPTION, "encrypted", encrypted),
                )
            ),
        ]

    def granted(self, data: StorageSpec, bucket: Resource) -> list[Resource]:
        return []

    def holding(self, resource: Resource) -> StorageStatus:
        name = resource.inputs["bucket"]
        return StorageStatus(
            kind="bucket",
            store="s3",
            name=name,
            location=resource.inputs.get("url") or f"s3://{name}",
            persistent=True,
            place=(resource.provider or {}).get("region"),
            usd_per_gb_month=_USD_A_GB_MONTH if resource.provider else None,
        )

    def grown(self, resource: Resource, gigabytes: int) -> Resource:
        return resource

    def exists(self, resource: Resource) -> bool:
        is_only_a_record = resource.provider is None  # the plugin has no keys to refresh it with
        return is_only_a_record or bool(
            api_of(resource).call("s3", "head_bucket", Bucket=resource.inputs["bucket"], absent=("404", "NoSuchBucket"))
        )

    def bytes_in(self, resource: Resource) -> tuple[int, bool] | None:
        if resource.provider is None and resource.inputs["keys"][0].startswith("AWS_"):
            return None  # what the environment has under these names may well be for AWS itself
        limit = {"PaginationConfig": {"MaxItems": MOST_COUNTED}}
        listed = api_of(resource).every("s3", "list_objects_v2", "Contents", Bucket=resource.inputs["bucket"], **limit)
        return sum(one["Size"] for one in listed), len(listed) < MOST_COUNTED

    def look(self, remote: Remote, keys: Mapping[str, str] | None) -> Sight:
        from skyiac.targets.aws.cloud import Aws

        if keys == {} and (advice := Aws().missing_login()):  # or the SDK would spend seconds looking for some
            raise LoginError(advice, is_missing=True)
        api = Api(_REGION) if keys == {} else _as_guest(remote.endpoint, remote.keys if keys else (), keys or {})
        prefix = remote.path.partition("/")[2]
        try:
            found = api.call("s3", "list_objects_v2", Bucket=remote.bucket, Prefix=prefix, MaxKeys=1)
        except RefusedError as error:
            return "missing" if error.code == "NoSuchBucket" else "denied"
        except LoginError:
            if keys == {}:
                raise
            return "denied"
        return "there" if found.get("Contents") or not prefix else "empty"


def create_compatible(inputs: Mapping[str, Any], given: Mapping[str, str]) -> None:
    api = _as_guest(inputs["endpoint"], inputs["keys"], given)
    if api.call("s3", "head_bucket", Bucket=inputs["bucket"], absent=("404", "NoSuchBucket")):
        raise SkyiacError(f"{inputs['url']} exists already. Plan again with its keys given, to use it as it is.")
    api.call("s3", "create_bucket", Bucket=inputs["bucket"])


def delete_compatible(state: Mapping[str, Any], given: Mapping[str, str]) -> None:
    api, bucket = _as_guest(state["endpoint"], state["keys"], given), {"Bucket": state["bucket"]}
    while listed := api.call("s3", "list_objects_v2", **bucket, absent=("NoSuchBucket",)).get("Contents"):
        for one in listed:  # not every store takes the checksums that deleting many at once comes with
            api.call("s3", "delete_object", **bucket, Key=one["Key"])
    api.call("s3", "delete_bucket", **bucket, absent=("NoSuchBucket",))
