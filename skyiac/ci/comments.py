"""Keeps one comment for each stack on a pull request, edited in place.

A hidden marker on the comment's first line names the stack and the checksum of the plan that it shows.
"""

import os
import re
from functools import cached_property
from typing import NamedTuple

from skyiac.ci.api import ForbiddenError
from skyiac.ci.threads import Thread, thread_of_this_run
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Progress, Warned, ignore
from skyiac.planner.lookup import Reference
from skyiac.planner.plan_files import read_plan
from skyiac.plans.file import SavedPlan
from skyiac.views.markdown import plan_markdown

_MARKER = re.compile(r"<!-- skyiac (?P<project>[^/\s]+)/(?P<stack>\S+) (?P<checksum>\w+) -->\r?\n")
_OUTCOME = "<!-- outcome -->"
NO_PLAN = "none"


class Comment(NamedTuple):
    id: int
    checksum: str
    text: str


class Comments:
    def __init__(self, thread: Thread, emit: Emit) -> None:
        self._thread, self._emit = thread, emit

    @cached_property
    def _existing(self) -> dict[tuple[str, str], Comment]:
        """skyiac's comments by project and stack.

        If concurrent runs posted two for one stack, the older one is used.
        """
        markers = ((number, _MARKER.match(body)) for number, body in reversed(self._thread.own_comments().items()))
        return {
            (marker["project"], marker["stack"]): Comment(number, marker["checksum"], marker.string[marker.end() :])
            for number, marker in markers
            if marker
        }

    def of(self, project: str) -> dict[str, Comment]:
        """Returns the project's comments by stack name."""
        return {
            stack: comment for (comment_project, stack), comment in self._existing.items() if comment_project == project
        }

    def show(self, saved: SavedPlan) -> None:
        self.post(saved.plan.project, saved.plan.stack, plan_markdown(saved.plan), saved.checksum)

    def post(self, project: str, stack: str, markdown: str, checksum: str = NO_PLAN) -> None:
        try:
            old = self._existing.get((project, stack))
            if old is None or (old.checksum, old.text) != (checksum, markdown):
                self._thread.write(f"<!-- skyiac {project}/{stack} {checksum} -->\n{markdown}", old.id if old else None)
        except ForbiddenError as error:
            if not add_to_summary(markdown):
                raise SkyiacError(f"{error} The token must be allowed to write to pull or merge requests.") from None
            self._emit(Warned(f"The token may not comment, as is usual for a fork. See the run's summary for {stack}."))
        else:
            self._emit(Progress(f"{'Updated' if old else 'Posted'} the comment on {stack}."))

    def add_outcome(self, project: str, stack: str, markdown: str) -> None:
        """Puts the outcome of applying a plan above that plan, replacing any earlier outcome."""
        old = self._existing[project, stack]
        plan_text = old.text.rpartition(f"{_OUTCOME}\n")[2]
        self.post(project, stack, f"{markdown}\n\n{_OUTCOME}\n{plan_text}", old.checksum)


def add_to_summary(markdown: str) -> bool:
    """Appends to the GitHub job's summary. Returns False if this job has none."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"{markdown}\n")
    return bool(path)


def comment(*plan_files: Reference, number: int | None = None, emit: Emit = ignore) -> None:
    """Posts each plan on the pull request or merge request with `number`, or by default on that of this CI run."""
    plans = {(saved.plan.project, saved.plan.stack): saved for saved in map(read_plan, plan_files)}
    comments = Comments(thread_of_this_run(number, emit), emit)
    for saved in plans.values():
        comments.show(saved)
