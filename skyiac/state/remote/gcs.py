"""Google Cloud Storage, through its JSON API."""

import json
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

import google.auth
import requests
from google.auth import exceptions
from google.auth.transport.requests import AuthorizedSession
from google.oauth2.credentials import Credentials
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

from skyiac.events import timed
from skyiac.state.address import Address
from skyiac.state.errors import StateError, UnwritableError
from skyiac.state.remote.objects import ABSENT, AT_ONCE, Found, age_of

_log = logging.getLogger(__name__)

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_LOGINS = ("GOOGLE_CREDENTIALS", "GOOGLE_OAUTH_ACCESS_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS")
_FOR_SIGNED_URLS = ("access_id", "private_key_path")


def _emulator() -> str:
    return os.environ.get("STORAGE_EMULATOR_HOST", "").removeprefix("http://").rstrip("/")


def _credentials() -> Any:
    """In the order in which the engine looks for them when it opens a state."""
    with warnings.catch_warnings(action="ignore"):
        if given := os.environ.get("GOOGLE_CREDENTIALS"):
            try:
                return google.auth.load_credentials_from_dict(json.loads(given), _SCOPES)[0]
            except ValueError:
                raise exceptions.DefaultCredentialsError("GOOGLE_CREDENTIALS does not hold a key's JSON") from None
        token = os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN")
        return Credentials(token) if token else google.auth.default(_SCOPES)[0]


@cache
def _session(emulator: str) -> requests.Session:
    session = requests.Session() if emulator else AuthorizedSession(_credentials())
    # Every write here may be repeated: it is conditional, or it writes the same again.
    passing = (408, 429, 500, 502, 503, 504)
    retry = Retry(4, backoff_factor=0.3, status_forcelist=passing, allowed_methods=None, raise_on_status=False)
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=AT_ONCE))
    return session


class Gcs:
    def __init__(self, address: Address) -> None:
        address.allow_only(_FOR_SIGNED_URLS)
        self._address, self._objects = address, f"storage/v1/b/{address.host}/o"
        self._has_seen_bucket = False

    def get(self, key: str) -> Found | None:
        answer = self._request("GET", self._path(key), {"alt": "media"}, also_fine=404)
        if answer.status_code == 404:
            if not self._has_seen_bucket:  # a missing bucket gives the same answer, and is no empty state
                self.versions(key, deep=False)
            return None
        age = age_of(answer.headers.get("Last-Modified"), answer.headers.get("Date"))
        return Found(answer.content, answer.headers["X-Goog-Generation"], age)

    def put(self, key: str, data: bytes, *, only_over: str | None = None) -> str | None:
        query = {"uploadType": "media", "name": key}
        if only_over is not None:
            query["ifGenerationMatch"] = "0" if only_over == ABSENT else only_over
        answer = self._request("POST", f"upload/{self._objects}", query, data, also_fine=412)
        return None if answer.status_code == 412 else str(answer.json()["generation"])

    def versions(self, prefix: str, *, deep: bool) -> dict[str, str]:
        query = {"prefix": prefix, "fields": "items(name,generation),prefixes,nextPageToken"}
        query |= {} if deep else {"delimiter": "/"}
        found: dict[str, str] = {}
        while True:
            page = self._request("GET", self._objects, query).json()
            found |= {one["name"]: str(one["generation"]) for one in page.get("items") or ()}
            found |= dict.fromkeys(page.get("prefixes") or (), ABSENT)
            if not page.get("nextPageToken"):
                return found
            query["pageToken"] = page["nextPageToken"]

    def remove(self, keys: Sequence[str]) -> None:
        with ThreadPoolExecutor(AT_ONCE) as pool:
            list(pool.map(lambda key: self._request("DELETE", self._path(key), {}, also_fine=404), keys))

    def for_engine(self) -> dict[str, str]:
        environment = {"PULUMI_BACKEND_URL": self._address.url({})}
        if emulator := _emulator():
            environment["STORAGE_EMULATOR_HOST"] = emulator
            if not any(map(os.environ.get, _LOGINS)):  # the engine insists on a login that it then does not use
                environment["GOOGLE_OAUTH_ACCESS_TOKEN"] = "unused"
        return environment

    def _path(self, key: str) -> str:
        return f"{self._objects}/{quote(key, safe='')}"

    def _request(
        self, method: str, path: str, query: dict[str, str], data: bytes | None = None, *, also_fine: int = 200
    ) -> requests.Response:
        root = f"http://{emulator}" if (emulator := _emulator()) else "https://storage.googleapis.com"
        headers = {} if data is None else {"Content-Type": "application/octet-stream"}
        subject = query.get("name") or query.get("prefix") or unquote(path.removeprefix(f"{self._objects}/"))
        with self._explained(to_write=method != "GET"), timed(_log, "%s %s", method, subject):
            session = _session(emulator)
            answer = session.request(method, f"{root}/{path}", query, data, headers, timeout=(10, 30))
            if answer.status_code != also_fine:
                answer.raise_for_status()
        self._has_seen_bucket |= answer.ok
        return answer

    @contextmanager
    def _explained(self, *, to_write: bool) -> Iterator[None]:
        try:
            yield
            return
        except requests.HTTPError as error:
            why = _refusal(error.response)
        except (requests.RequestException, exceptions.TransportError) as error:
            why = f"there is no answer ({type(error).__name__}). Check the network and proxy settings."
        except exceptions.GoogleAuthError as error:
            why = f"{str(error.args[0]).rstrip('.')}. Log in with `gcloud auth application-default login`."
        failure, verb = (UnwritableError, "write to") if to_write else (StateError, "read")
        raise failure(f"Cannot {verb} the state in {self._address}: {why}")


def _refusal(answer: Any) -> str:
    if answer.status_code == 404:
        return "there is no such bucket. Create it, or mend the URL."
    message = f"HTTP {answer.status_code}"
    with suppress(ValueError, LookupError, TypeError):
        message = answer.json()["error"]["message"].rstrip(".")
    return f"{message}. Check your Google credentials, and what they may do with the bucket."
