"""Calls GitHub's or GitLab's REST API, which page and limit alike."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import requests

from skyiac.errors import SkyiacError
from skyiac.events import Emit, Progress, timed

_log = logging.getLogger(__name__)

_ATTEMPTS, _LONGEST_WAIT_SECONDS = 5, 300


class ForbiddenError(SkyiacError):
    """The token is good, but may not do this."""


class Api:
    def __init__(self, name: str, root: str, token: str, emit: Emit) -> None:
        self._name, self._root, self._emit = name, root.rstrip("/"), emit
        self._session = requests.Session()
        # As `auth`, so that a ~/.netrc cannot replace it. It is dropped on a redirect to another host.
        self._session.auth = lambda request: _signed(request, token.strip())

    def call(self, method: str, path: str, body: Mapping[str, str] | None = None) -> requests.Response:
        url = path if path.startswith(f"{self._root}/") else f"{self._root}/{path}"
        endpoint = path.removeprefix(f"{self._root}/")
        for attempt in range(1, _ATTEMPTS + 1):
            # A POST that failed midway may have been done all the same.
            may_repeat = method != "POST" and attempt < _ATTEMPTS
            try:
                with timed(_log, "%s %s", method, endpoint):
                    answer = self._session.request(method, url, json=body, timeout=(10, 60))
            except requests.RequestException as error:
                if not may_repeat:
                    raise SkyiacError(f"Cannot reach {self._name} at {self._root}: {type(error).__name__}.") from None
                time.sleep(attempt / 2)
                continue
            _log.debug("%s answered attempt %d with status %d", self._name, attempt, answer.status_code)
            if (seconds := _rest_asked_for(answer)) is not None and attempt < _ATTEMPTS:
                if seconds > _LONGEST_WAIT_SECONDS:
                    raise SkyiacError(f"{self._name}'s rate limit holds for {seconds / 60:.0f} min. Try again then.")
                self._emit(Progress(f"Waiting {seconds:.0f} s for {self._name}'s rate limit"))
                time.sleep(seconds)
            elif answer.status_code >= 500 and may_repeat:
                time.sleep(attempt / 2)
            else:
                break
        return self._checked(answer, f"{method} {endpoint}")

    def _checked(self, answer: requests.Response, what: str) -> requests.Response:
        if answer.ok:
            return answer
        said = f"{self._name} refused {what} ({answer.status_code}"
        with suppress(ValueError, LookupError, TypeError):
            said += f": {answer.json()['message']}"
        if answer.status_code == 403 and _rest_asked_for(answer) is None:
            raise ForbiddenError(f"{said}).")
        advice = {401: " Check the token.", 404: " Check the number, and that the token can see the repository."}
        raise SkyiacError(f"{said}).{advice.get(answer.status_code, '')}")

    def get(self, path: str) -> Any:
        return self._json(self.call("GET", path))

    def pages(self, path: str) -> Iterator[Any]:
        next_path: str | None = f"{path}{'&' if '?' in path else '?'}per_page=100"
        while next_path:
            answer = self.call("GET", next_path)
            yield self._json(answer)
            next_path = answer.links.get("next", {}).get("url")

    def _json(self, answer: requests.Response) -> Any:
        try:
            return answer.json()
        except ValueError:
            raise SkyiacError(f"{self._root} does not answer as {self._name}'s API does. Check the address.") from None


def _signed(request: requests.PreparedRequest, token: str) -> requests.PreparedRequest:
    request.headers["Authorization"] = f"Bearer {token}"
    return request


def _rest_asked_for(answer: requests.Response) -> float | None:
    headers = answer.headers
    if answer.status_code not in (403, 429):
        return None
    if headers.get("Retry-After", "").isdigit():
        return float(headers["Retry-After"])
    if headers.get("X-RateLimit-Remaining") == "0" and headers.get("X-RateLimit-Reset", "").isdigit():
        return max(1, float(headers["X-RateLimit-Reset"]) - time.time())
    return 60 if answer.status_code == 429 or "secondary rate limit" in answer.text else None
