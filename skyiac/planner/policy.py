"""Policies, for the commands that make no plan."""

from collections.abc import Collection, Sequence

from skyiac.errors import SkyiacError
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.planning.policy import Footprint, approved_policies, footprint_now, together, violations
from skyiac.spec.policy import Policy, project_policy, stack_policy
from skyiac.spec.tree import Findings
from skyiac.state.approval import ApprovedTask
from skyiac.state.stack import StackState


def policies_of(stack: StackState, snapshot: StackSnapshot, findings: Findings) -> dict[str, Policy]:
    """Those that were last applied, and those in this checkout."""
    project, last = stack.project, snapshot.approval
    written = project_policy(project.root, findings) if project.is_declared else {}
    written |= stack_policy(project.root / last.source, Findings()) if last else {}
    return together(written, approved_policies(last))


def enforce(
    stack: StackState, snapshot: StackSnapshot, tasks: Sequence[ApprovedTask], starting: Collection[str] = ()
) -> None:
    """For what is about to be done to `tasks`. The nodes of those that are `starting` count as running."""
    findings = Findings()
    policies = policies_of(stack, snapshot, findings)
    findings.raise_errors()
    footprints = {name: footprint_now(name, snapshot) for name in snapshot.task_clusters}
    footprints |= {
        name: Footprint(footprints[name].places, footprints[name].running + footprints[name].stopped)
        for name in starting
    }
    settled = [task.at(task.pin.model_copy(update={"fallbacks": ()})) for task in tasks]
    if broken := violations(policies, settled, footprints):
        raise SkyiacError("\n".join([*broken, "That breaks a policy, so nothing was done."]))
