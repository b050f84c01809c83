"""One comment for each stack, edited in place. Its first line says which plan it shows."""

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
    def _found(self) -> dict[tuple[str, str], Comment]:
        """Of two that runs at once have made, the older one is kept up."""
        markers = ((number, _MARKER.match(body)) for number, body in reversed(self._thread.own_comments().items()))
        return {
            (one["project"], one["stack"]): Comment(number, one["checksum"], one.string[one.end() :])
            for number, one in markers
            if one
        }

    def of(self, project: str) -> dict[str, Comment]:
        """By stack."""
        return {stack: comment for (own, stack), comment in self._found.items() if own == project}

    def show(self, saved: SavedPlan) -> None:
        self.say(saved.plan.project, saved.plan.stack, plan_markdown(saved.plan), saved.checksum)

    def say(self, project: str, stack: str, markdown: str, checksum: str = NO_PLAN) -> None:
        try:
            old = self._found.get((project, stack))
            if old is None or (old.checksum, old.text) != (checksum, markdown):
                self._thread.write(f"<!-- skyiac {project}/{stack} {checksum} -->\n{markdown}", old.id if old else None)
        except ForbiddenError as error:
            if not add_to_summary(markdown):
                raise SkyiacError(f"{error} The token must be allowed to write to pull or merge requests.") from None
            self._emit(Warned(f"The token may not comment, as a fork's may not. {stack} is in the run's summary."))
        else:
            self._emit(Progress(f"{'Updated' if old else 'Posted'} the comment on {stack}."))

    def add_outcome(self, project: str, stack: str, markdown: str) -> None:
        """Above the plan, in place of any earlier one."""
        old = self._found[project, stack]
        self.say(
            project, stack, f"{markdown}\n\n{_OUTCOME}\n{old.text.rpartition(_OUTCOME + chr(10))[2]}", old.checksum
        )


def add_to_summary(markdown: str) -> bool:
    """Whether there is one."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(path, "a", encoding="utf-8") as file:
            file.write(f"{markdown}\n")
    return bool(path)


def comment(*plan_files: Reference, number: int | None = None, emit: Emit = ignore) -> None:
    """Posts each plan on the pull request or merge request of this CI run, or on that with `number`."""
    plans = {(one.plan.project, one.plan.stack): one for one in map(read_plan, plan_files)}
    comments = Comments(thread_of_this_run(number, emit), emit)
    for saved in plans.values():
        comments.show(saved)
