"""The Pulumi program of a skyiac project, for plain `pulumi preview`."""

import os

from skyiac.engine.program import Keys, preview_under_plain_pulumi
from skyiac.graph import Graph
from skyiac.planner.draft import draft_of
from skyiac.planner.inputs import read_inputs
from skyiac.planner.options import PlanOptions
from skyiac.planning.build import propose
from skyiac.spec.project import find_project


def pulumi_program() -> None:
    """Call this from the project's `__main__.py`. It registers what `skyiac plan` would show for the stack."""
    os.chdir(find_project().root)
    preview_under_plain_pulumi(_graph)


def _graph(stack: str) -> tuple[Graph, Keys]:
    options = PlanOptions()
    draft = draft_of(read_inputs(stack, options))
    proposal = propose(draft, draft.snapshot, options)
    return proposal.graph, proposal.settled
