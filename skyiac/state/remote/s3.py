"""S3, and the stores that speak its protocol."""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import exceptions
from botocore.config import Config

from skyiac.agent.node.waiting import backoff
from skyiac.events import timed
from skyiac.state.address import Address
from skyiac.state.errors import StateError, UnwritableError
from skyiac.state.remote.objects import ABSENT, AT_ONCE, Found, age_of

_log = logging.getLogger(__name__)

_PATH_STYLE = ("s3ForcePathStyle", "use_path_style", "hostname_immutable")
_NO_TLS = ("disableSSL", "disable_https")
_PASSED_ON = ("profile", "ssetype", "kmskeyid", "accelerate", "dualstack", "fips")
# They tune an SDK, and the engines disagree about which of them exist.
_WITHOUT_EFFECT = ("awssdk", "rate_limiter_capacity", "request_checksum_calculation", "response_checksum_validation")
_ENCRYPTION = {"ssetype": "ServerSideEncryption", "kmskeyid": "SSEKMSKeyId"}
_CONFLICT_ATTEMPTS = 5

_making = threading.Lock()  # a session is not safe for threads; its clients are


@cache
def _client(address: Address) -> Any:
    endpoint = address.options.get("endpoint")
    if endpoint and "://" not in endpoint:
        endpoint = f"{'http' if address.is_on(*_NO_TLS) else 'https'}://{endpoint}"
    session = botocore.session.Session(profile=address.options.get("profile"))
    region = address.options.get("region") or os.environ.get("AWS_REGION") or session.get_config_variable("region")
    config = Config(
        connect_timeout=10,
        read_timeout=30,
        retries={"mode": "standard", "total_max_attempts": 4},
        max_pool_connections=AT_ONCE,
        s3={
            "addressing_style": "path" if address.is_on(*_PATH_STYLE) else "auto",
            "use_accelerate_endpoint": address.is_on("accelerate"),
        },
        use_dualstack_endpoint=address.is_on("dualstack") or None,
        use_fips_endpoint=address.is_on("fips") or None,
        request_checksum_calculation="when_required",  # other makers' stores refuse the newer checksums
    )
    return session.create_client("s3", region_name=region or "us-east-1", endpoint_url=endpoint, config=config)


class S3:
    def __init__(self, address: Address) -> None:
        address.allow_only(("region", "endpoint", *_PATH_STYLE, *_NO_TLS, *_PASSED_ON, *_WITHOUT_EFFECT))
        self._address, self._bucket = address, address.host

    def get(self, key: str) -> Found | None:
        with self._calling(f"GET {key}") as client:
            try:
                answer = client.get_object(Bucket=self._bucket, Key=key)
            except client.exceptions.NoSuchKey:
                return None
            headers = answer["ResponseMetadata"]["HTTPHeaders"]
            return Found(
                answer["Body"].read(), answer["ETag"], age_of(headers.get("last-modified"), headers.get("date"))
            )

    def put(self, key: str, data: bytes, *, only_over: str | None = None) -> str | None:
        extra = {
            field: self._address.options[name] for name, field in _ENCRYPTION.items() if name in self._address.options
        }
        if only_over is not None:
            extra |= {"IfNoneMatch": "*"} if only_over == ABSENT else {"IfMatch": only_over}
        delays = islice(backoff(), _CONFLICT_ATTEMPTS)
        with self._calling(f"PUT {key}", to_write=True) as client:
            while True:
                try:
                    return str(client.put_object(Bucket=self._bucket, Key=key, Body=data, **extra)["ETag"])
                except exceptions.ClientError as error:
                    code = error.response["Error"].get("Code")
                    if only_over is not None and code in ("PreconditionFailed", "NoSuchKey"):
                        return None
                    # Two conditional writes have met, and it is not yet known whether the other one won.
                    if code != "ConditionalRequestConflict" or (delay := next(delays, None)) is None:
                        raise
                    time.sleep(delay)

    def versions(self, prefix: str, *, deep: bool) -> dict[str, str]:
        found: dict[str, str] = {}
        with self._calling(f"LIST {prefix}") as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, **({} if deep else {"Delimiter": "/"})):
                found |= {one["Key"]: one["ETag"] for one in page.get("Contents", ())}
                found |= {one["Prefix"]: ABSENT for one in page.get("CommonPrefixes", ())}
        return found

    def remove(self, keys: Sequence[str]) -> None:
        with self._calling(f"DELETE of {len(keys)} keys", to_write=True) as client, ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(lambda key: client.delete_object(Bucket=self._bucket, Key=key), keys))

    def for_engine(self) -> dict[str, str]:
        """Spells out what botocore has resolved, in the one form that old and new engines both take."""
        given = self._address.options
        options = {name: given[name] for name in _PASSED_ON if name in given}
        with self._calling("Resolving the endpoint") as client:
            endpoint, options["region"] = client.meta.endpoint_url, client.meta.region_name
            is_amazons = (urlsplit(endpoint).hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn"))
            if is_amazons and "region" not in given:  # botocore follows a bucket to its region; the engine does not
                with suppress(exceptions.ClientError, KeyError):
                    options["region"] = client.head_bucket(Bucket=self._bucket)["BucketRegion"]
        if "endpoint" in given or not is_amazons:
            options["endpoint"] = endpoint
        if "endpoint" in options or self._address.is_on(*_PATH_STYLE):
            options["s3ForcePathStyle"] = "true"
        return {"PULUMI_BACKEND_URL": self._address.url(options)}

    @contextmanager
    def _calling(self, request: str, *, to_write: bool = False) -> Iterator[Any]:
        try:
            with timed(_log, "%s", request):
                with _making:
                    client = _client(self._address)
                yield client
        except (exceptions.ClientError, exceptions.BotoCoreError, ValueError) as error:
            failure, verb = (UnwritableError, "write to") if to_write else (StateError, "read")
            raise failure(f"Cannot {verb} the state in {self._address}: {_explained(error)}") from None


def _explained(error: Exception) -> str:
    if isinstance(error, exceptions.ClientError):
        code, message = (error.response["Error"].get(key) or "" for key in ("Code", "Message"))
        if code == "NoSuchBucket":
            return "there is no such bucket. Create it, or mend the URL."
        return f"{code}: {message.rstrip('.')}. Check your AWS credentials, and what they may do with the bucket."
    cause = str(error).rstrip(".")
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError):
        return f"{cause}. Check the URL, and the network and proxy settings."
    if isinstance(error, exceptions.ParamValidationError | ValueError):
        return f"{cause}. Mend the URL."
    return f"{cause}. Log in to AWS (`aws sso login`, or keys), and repeat the command."
