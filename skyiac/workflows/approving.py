"""Stores a plan as the stack's approval, with the files that will be needed later."""

from functools import cache, partial

from skyiac.agent.files import FILE
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Warned
from skyiac.names import CONTROLLER, first_few, printable
from skyiac.planning.bounds import beyond
from skyiac.planning.build import Proposal, propose
from skyiac.planning.situation import Situation
from skyiac.planning.standing import standings
from skyiac.spec.secret_files import SecretFiles
from skyiac.state import kept_logs, kept_uploads
from skyiac.state.approval import Approval
from skyiac.state.entries import Approved, TaskRemoved
from skyiac.state.secret_paths import note_secret_paths
from skyiac.uploads.manifest import Manifest
from skyiac.workflows.inputs import Inputs
from skyiac.workflows.operator import Operator
from skyiac.workflows.options import PlanOptions
from skyiac.workflows.strays import remove_strays
from skyiac.workflows.upload_key import ensure_upload_key


def same_input(one: Approval, other: Approval | None) -> bool:
    leave_out = {"serial": True, "removed": True, "retries_until_up": True, "tasks": {"__all__": {"intent"}}}
    return other is not None and one.model_dump(exclude=leave_out) == other.model_dump(exclude=leave_out)  # type: ignore[arg-type]


def approve(
    operator: Operator, inputs: Inputs, shown: Proposal, options: PlanOptions, *, retry_until_up: bool = False
) -> Approval:
    """Plans again under the lock, and stores the result if it stays within what was shown."""
    stack, situation = inputs.stack, operator.survey()
    request = situation.history.destroy
    if request and request != inputs.situation.history.destroy:
        raise SkyiacError(f"{request.by} has destroyed the stack since the plan was made. Nothing was changed.")
    fresh = propose(inputs.draft, situation, options)
    if excess := beyond(fresh.plan, shown.plan):
        raise SkyiacError(
            f"The stack has changed since the plan was made, and `up` would now also {', '.join(excess)}. "
            "Nothing was changed. Run it again to see the new plan."
        )
    if fresh.plan.violations:
        raise SkyiacError("\n".join([*fresh.plan.violations, "The stack has changed since the plan was made."]))
    if not fresh.plan.has_work and same_input(fresh.approval, situation.approval):
        return fresh.approval  # another `up` of the same input got there first
    approval = fresh.approval.model_copy(update={"retries_until_up": retry_until_up})
    needed = _keep_uploads(inputs, fresh, situation, operator.emit)
    note_secret_paths(stack, SecretFiles().paths)
    remove_strays(situation, operator.emit)  # only the old approval knows where they are
    stack.store_approval(approval)
    for task in situation.approval.tasks if situation.approval else ():
        if approval.task(task.name) is None:
            stack.ledger.append(TaskRemoved(task=task.name))
    stack.ledger.append(Approved(serial=approval.serial))
    kept_logs.trim(stack, approval)
    last_runs = filter(None, map(situation.latest_run, situation.jobs))
    kept_uploads.drop_unused(stack, needed | {job.created.manifest or "" for job in last_runs}, needed)
    return approval


def _keep_uploads(inputs: Inputs, proposal: Proposal, situation: Situation, emit: Emit) -> set[str]:
    """Returns the manifests of all tasks that are not over. Copying takes time, so only some have their files kept."""
    approval, waiting = proposal.approval, {task.name for task in proposal.plan.tasks if task.action == "wait"}
    stack, now, checked, listed, kept = inputs.stack, standings(approval, situation), set(), set(), set()
    upload_key = cache(partial(ensure_upload_key, stack))
    unfinished = [task for task in approval.tasks if not now[task.name].is_over]
    has_controller = approval.task(CONTROLLER) is not None
    for task in (task for task in unfinished if not task.intent.held and (task.intent.owed or task.recovery)):
        manifest = inputs.manifests[task.name]
        if id(manifest.sources) not in checked:  # tasks with the same uploads share it
            checked.add(id(manifest.sources))
            _require_as_planned(manifest, emit)
        if manifest.digest not in listed:
            listed.add(manifest.digest)
            kept_uploads.keep_manifest(stack, manifest)
        is_for_later = task.recovery or task.membership or task.name in waiting or not now[task.name].has_turn
        is_wanted = (has_controller or is_for_later) and manifest.digest not in kept
        if is_wanted and any(entry.kind == FILE for entry in manifest.own_entries):
            kept.add(manifest.digest)
            kept_uploads.keep_content(stack, manifest, upload_key())
            if not has_controller:  # one that release 0.1.0 started can read only the copy in clear
                kept_uploads.drop_clear_content(stack, manifest)
    return {task.manifest for task in unfinished}


def _require_as_planned(manifest: Manifest, emit: Emit) -> None:
    grown, changed = manifest.freeze_grown()
    if changed:
        raise SkyiacError(
            f"{printable(changed[0])} has changed since the plan was made, so nothing was changed. "
            "Run the command again."
        )
    if grown:
        emit(Warned(f"What was appended to {printable(first_few(grown))} since the plan was made is not uploaded."))
