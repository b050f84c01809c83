"""The comments of one pull request on GitHub, or of one merge request on GitLab."""

import json
import os
import re
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import quote

from skyiac.ci.api import Api, ForbiddenError
from skyiac.errors import SkyiacError
from skyiac.events import Emit


class Thread(Protocol):
    def own_comments(self) -> dict[int, str]:
        """Returns the bodies of the comments that this token's user wrote, by id and oldest first.

        The author must be checked, because anyone can paste skyiac's marker into a comment.
        """

    def write(self, body: str, comment_id: int | None) -> None: ...


def required_variable(name: str, advice: str) -> str:
    if not (value := os.environ.get(name)):
        raise SkyiacError(f"{name} is not set. {advice}")
    return value


def github_event() -> dict[str, Any]:
    with suppress(KeyError, OSError, ValueError):
        return dict(json.loads(Path(os.environ["GITHUB_EVENT_PATH"]).read_bytes()))
    return {}


class Repository:
    """The GitHub repository of this CI run."""

    def __init__(self, emit: Emit) -> None:
        token = os.environ.get("GH_TOKEN") or required_variable(
            "GITHUB_TOKEN", "Give a token that may write to pull requests."
        )
        self.api = Api("GitHub", os.environ.get("GITHUB_API_URL") or "https://api.github.com", token, emit)
        self.path = f"repos/{required_variable('GITHUB_REPOSITORY', 'Set it to OWNER/NAME.')}"


class PullRequest:
    def __init__(self, repository: Repository, number: int) -> None:
        self._api, self._issues, self._number = repository.api, f"{repository.path}/issues", number

    @cached_property
    def _login(self) -> str | None:
        """The login of the token's user. None for a workflow's or an app's token, which may not look it up."""
        with suppress(ForbiddenError):
            return str(self._api.get("user")["login"])
        return None

    def own_comments(self) -> dict[int, str]:
        def is_own(user: dict[str, Any]) -> bool:
            return bool(user.get("login") == self._login if self._login else user.get("type") == "Bot")

        pages = self._api.pages(f"{self._issues}/{self._number}/comments")
        return {
            comment["id"]: comment.get("body") or ""
            for page in pages
            for comment in page
            if is_own(comment.get("user") or {})
        }

    def write(self, body: str, comment_id: int | None) -> None:
        if comment_id is None:
            self._api.call("POST", f"{self._issues}/{self._number}/comments", {"body": body})
        else:
            self._api.call("PATCH", f"{self._issues}/comments/{comment_id}", {"body": body})


class MergeRequest:
    def __init__(self, number: int, emit: Emit) -> None:
        token = required_variable(
            "GITLAB_TOKEN", "Give a token with the api scope; the CI job's own token cannot comment."
        )
        self._api = Api("GitLab", required_variable("CI_API_V4_URL", "Set it to https://HOST/api/v4."), token, emit)
        project = os.environ.get("CI_MERGE_REQUEST_PROJECT_ID") or required_variable(
            "CI_PROJECT_ID", "Set it to the project's id."
        )
        self._notes = f"projects/{quote(project, safe='')}/merge_requests/{number}/notes"

    def own_comments(self) -> dict[int, str]:
        me, pages = self._api.get("user")["id"], self._api.pages(f"{self._notes}?sort=asc")
        return {comment["id"]: comment["body"] for page in pages for comment in page if comment["author"]["id"] == me}

    def write(self, body: str, comment_id: int | None) -> None:
        path = self._notes if comment_id is None else f"{self._notes}/{comment_id}"
        self._api.call("POST" if comment_id is None else "PUT", path, {"body": body})


def thread_of_this_run(number: int | None, emit: Emit) -> Thread:
    """Returns the comment thread that the variables of GitHub Actions or GitLab CI point to.

    `number` overrides them.
    """
    advice = "Run this for a pull request or a merge request, or give its number with --pr."
    if os.environ.get("GITLAB_CI") or os.environ.get("CI_API_V4_URL"):
        return MergeRequest(number or int(required_variable("CI_MERGE_REQUEST_IID", advice)), emit)
    in_ref = re.match(r"refs/pull/(\d+)/", os.environ.get("GITHUB_REF", ""))
    number = number or github_event().get("pull_request", {}).get("number") or (int(in_ref[1]) if in_ref else None)
    if not number:
        raise SkyiacError(f"There is no pull request to comment on. {advice}")
    return PullRequest(Repository(emit), number)
