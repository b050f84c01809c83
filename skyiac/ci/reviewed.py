"""Finds the plans that were shown on the pull request that a commit came from."""

import io
import zipfile
from typing import Any, NamedTuple
from urllib.parse import quote

from skyiac.ci.threads import Repository
from skyiac.errors import SkyiacError
from skyiac.names import ascii_name


class MergedRequest(NamedTuple):
    number: int
    head: str
    """The pull request's last commit."""


def artifact_name(project: str, head: str) -> str:
    return f"skyiac-plans-{ascii_name(project)}-{head}"


def merged_request(repository: Repository, commit: str) -> MergedRequest | None:
    listed = (request for page in repository.api.pages(f"{repository.path}/commits/{commit}/pulls") for request in page)
    found = (request for request in listed if request.get("merged_at") and request.get("merge_commit_sha") == commit)
    return next((MergedRequest(request["number"], request["head"]["sha"]) for request in found), None)


def plan_files(repository: Repository, project: str, head: str) -> dict[str, bytes]:
    """Returns the plan files, by name, that the latest workflow run for the commit `head` saved."""

    def is_trusted(artifact: dict[str, Any]) -> bool:
        """Checks where the artifact came from, because a fork's workflow can upload one under any name."""
        run = artifact.get("workflow_run") or {}
        is_from_this_repository = run.get("head_sha") == head and run.get("head_repository_id") == run.get(
            "repository_id"
        )
        return is_from_this_repository and not artifact.get("expired")

    artifacts = f"{repository.path}/actions/artifacts"
    pages = repository.api.pages(f"{artifacts}?name={quote(artifact_name(project, head))}")
    if not (ids := [artifact["id"] for page in pages for artifact in page["artifacts"] if is_trusted(artifact)]):
        return {}
    raw = repository.api.call("GET", f"{artifacts}/{max(ids)}/zip").content
    try:
        with zipfile.ZipFile(io.BytesIO(raw)) as archive:
            return {name: archive.read(name) for name in archive.namelist() if name.endswith(".plan")}
    except zipfile.BadZipFile as error:
        raise SkyiacError(f"The download of the reviewed plans is damaged ({error}). Run this job again.") from None
