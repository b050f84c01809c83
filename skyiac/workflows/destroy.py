"""Removes all of a stack's resources. It needs the state alone: no task file, and no secret."""

import errno
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NoReturn

from skyiac.engine.failure import EngineError
from skyiac.errors import SkyiacError
from skyiac.events import Confirm, Emit, Planned, Progress, Warned, ignore
from skyiac.graph import Graph, Step, is_data
from skyiac.infra.machines import keyring
from skyiac.names import first_few, who
from skyiac.planning.build import propose
from skyiac.planning.cost import hourly_now
from skyiac.planning.diff import settled
from skyiac.planning.model import Plan
from skyiac.planning.situation import Situation
from skyiac.planning.storage import kept_for_others
from skyiac.state import LOCK_TIMEOUT_SECONDS, kept_logs, kept_outputs, kept_uploads
from skyiac.state.entries import Destroyed, DestroyRequested
from skyiac.state.history import History, Job
from skyiac.state.salvage import as_if_salvaged, salvage, why_unreadable
from skyiac.state.stack import StackState
from skyiac.transport import UnreachableError, with_second_try
from skyiac.workflows.applying import apply, approved_to_go, sweep
from skyiac.workflows.approving import approve
from skyiac.workflows.cancelling import cancel_jobs
from skyiac.workflows.consent import require_consent, require_no_violations
from skyiac.workflows.folder_stacks import standing_namesakes
from skyiac.workflows.following import Followers
from skyiac.workflows.inputs import Inputs
from skyiac.workflows.lookup import Reference, find_stack, source_of
from skyiac.workflows.loop import Loop
from skyiac.workflows.operator import Operator, operating
from skyiac.workflows.options import PlanOptions
from skyiac.workflows.probe import record_end
from skyiac.workflows.readiness import check_engine_can_open
from skyiac.workflows.removal import is_over, plan_removal, removal_draft, tell_what_is_kept
from skyiac.workflows.reports import JobReport, Result
from skyiac.workflows.strays import remove_strays
from skyiac.workflows.supplies import Supplies
from skyiac.workflows.survey import survey


def destroy(
    target: Reference,
    *,
    stack: str | None = None,
    targets: Sequence[str] = (),
    yes: bool = False,
    delete_data: bool = False,
    forget: bool = False,
    confirm: Confirm | None = None,
    emit: Emit = ignore,
    lock_timeout: float = LOCK_TIMEOUT_SECONDS,
) -> Result:
    """The result lists the jobs that were still under way. Logs stay readable, and so does lasting data.

    `targets` are the only tasks to remove. `forget` deletes nothing, and only drops the stack from the state: for a
    cluster that no longer exists.
    """
    if forget and targets:
        raise SkyiacError("--forget drops a whole stack. Leave --target out.")
    if forget and delete_data:
        raise SkyiacError("--forget deletes nothing. Leave it or --delete-data out.")
    stored = find_stack(target, stack)
    if (damage := why_unreadable(stored)) and targets:
        raise damage
    if damage:
        advice = "Upgrade to read it." if damage.is_newer else "It is left as it is."
        emit(Warned(f"{damage.cause}. {advice} This `destroy` goes by Pulumi's state and the owner tags instead."))
    state = as_if_salvaged(stored)

    def ask(question: str) -> None:
        require_consent(question, yes=yes, confirm=confirm)
        if damage:
            with stored.lock("destroy", lambda message: emit(Progress(message)), lock_timeout):
                salvage(stored)

    try:
        before = survey(state, record=not (forget or damage), offline=forget)
    except UnreachableError as error:
        advice = f"If it is gone for good, `skyiac destroy {state.name} --forget` drops the stack."
        raise UnreachableError(f"{error}\nNothing was deleted. {advice}") from error
    if not damage and is_over(state, before, delete_data=delete_data or forget):
        emit(Progress(f"Stack {state.name} has nothing to destroy."))
        for other in standing_namesakes(state):
            emit(Progress(f"The stack of that name that was started from {other} is another, and is left alone."))
        tell_what_is_kept(state, before, emit)
        return Result(stack=state.name)
    if forget:
        return _forget(stored, before, ask, emit, lock_timeout)
    check_engine_can_open(state, emit)
    shown = plan_removal(state, source_of(target, state), before, targets, delete_data=delete_data)
    emit(Planned(shown))
    require_no_violations(shown)
    what = f"{', '.join(shown.targets)} of stack" if targets else "stack"
    ask(f"Destroy {what} {state.name}{', and delete its data' * delete_data}?")
    return carry_out(stored, before, shown, emit, lock_timeout)


def carry_out(
    state: StackState,
    before: Situation,
    shown: Plan,
    emit: Emit,
    lock_timeout: float,
    check: Callable[[History], None] = lambda _: None,
) -> Result:
    """`check` has the last word, at the moment at which the request is recorded."""
    if shown.targets:
        return _destroy_tasks(state, before, shown.targets, emit, lock_timeout, check)

    def request(history: History) -> DestroyRequested:
        check(history)
        _require_shown(state, history, before)
        return DestroyRequested()

    # Before the lock, so that an `up` that holds it stops, and takes no lost node for a preemption.
    try:
        state.ledger.append_from(request)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _make_room(state, before, emit)
    with operating(state, "destroy", emit, lock_timeout) as operator:
        cancelled = _end_jobs(operator)
        situation = operator.survey()
        doomed, used = _data_to_delete(shown, situation)
        kept: Graph = {name: situation.clusters[name].existing for name in situation.held.keys() - doomed}
        if situation.in_use:
            _destroy_all_but_what_is_in_use(operator, situation, kept)
        for cluster in situation.clusters.values():
            operator.wind_down(cluster, cluster.nodes, "down", situation)
        remove_strays(situation, operator.emit)
        checkpoint = state.checkpoint()
        if doomed & situation.lasting.keys():
            _run_engine(operator, situation, _unprotected({**kept, **situation.lasting}, doomed))
            _run_engine(operator, operator.survey(), kept)
        elif checkpoint.resources or (not checkpoint.foreign and (checkpoint.entries or checkpoint.was_interrupted)):
            _run_engine(operator, situation, kept)
        sweep(operator, situation, keep=())
        after = operator.survey()
        _remove_detours(operator, after)
        keyring.forget(state.owner)
        kept_uploads.drop_unused(state, (), ())
        if shown.delete_data:
            kept_outputs.drop_all(state)
        state.ledger.append(Destroyed(keeps_data=bool(after.held)))
        operator.emit(Progress(f"Destroyed stack {state.name}."))
        if checkpoint.foreign:
            operator.emit(Progress(f"Left {first_few(checkpoint.foreign)}, which skyiac did not make."))
        tell_what_is_kept(state, after, operator.emit)
    kept_logs.trim(state, state.approval())
    if used and shown.delete_data:
        reasons = " ".join(kept_for_others(situation.held[name], users) for name, users in used.items())
        raise SkyiacError(f"{reasons} Run the command again once that has been destroyed, or no longer uses it.")
    jobs = state.ledger.read().jobs
    return Result(stack=state.name, jobs=[JobReport.of(jobs[job.task][job.id]) for job in cancelled])


def _data_to_delete(shown: Plan, situation: Situation) -> tuple[set[str], dict[str, Sequence[str]]]:
    """The buckets and volumes that go, and those that stay only because other stacks use them, with their users.

    Data that another `up` has made since the plan was shown stays too, unless it comes and goes with a task's nodes.
    """
    at_stake = situation.held.keys() - (() if shown.delete_data else situation.lasting.keys())
    used = situation.used_by_others(at_stake)
    shared = situation.last_approval.shared if situation.last_approval else ()
    listed = {change.task for change in shown.changes} | {one.name for one in shared if one.goes_with}
    return (at_stake & listed) - used.keys(), used


def _require_shown(state: StackState, history: History, before: Situation) -> None:
    """Raises if an `up` has added a task since the plan was made, because the plan does not list its nodes."""
    shown = {*before.clusters, *(task.name for task in (before.last_approval.tasks if before.last_approval else ()))}
    approval = state.approval(history) if history.is_live else None
    if approval and (added := [task.name for task in approval.tasks if task.name not in shown]):
        raise SkyiacError(
            f"The stack has gained {first_few(added)} since the plan was made. Nothing was changed. Run it again."
        )


def _destroy_tasks(
    state: StackState,
    before: Situation,
    targets: Sequence[str],
    emit: Emit,
    lock_timeout: float,
    check: Callable[[History], None],
) -> Result:
    """As an `up` of the stack without them."""
    inputs, options = Inputs(state, before, removal_draft(state, before, targets), {}, {}, {}), PlanOptions()
    shown = propose(inputs.draft, before, options)
    with Followers(state, emit) as followers, operating(state, "destroy", followers.emit, lock_timeout) as operator:
        check(history := state.ledger.read())
        if history.serial != before.history.serial:
            raise SkyiacError("The stack has been applied since the plan was made. Nothing was changed. Run it again.")
        loop = Loop(state, shown.approval, before, Supplies(state), followers, "up")
        loop.adopt(approve(operator, inputs, shown, options))
        loop.converge(operator)
        after = operator.survey()
    if left := [name for name in targets if name in after.clusters]:
        raise SkyiacError(f"{first_few(left)} is still there, as a job has not ended yet. Run the command again.")
    emit(Progress(f"Destroyed {', '.join(targets)}. The next `up` without --target makes it again."))
    cancelled = (after.jobs[name][job.id] for name in targets for job in before.active(name))
    return Result(stack=state.name, jobs=list(map(JobReport.of, cancelled)))


def _unprotected(graph: Graph, names: Collection[str]) -> Graph:
    """The engine deletes nothing that is protected, so that takes a pass of its own."""
    return {
        name: [one.model_copy(update={"protect": one.protect and name not in names}) for one in graph[name]]
        for name in graph
    }


def _remove_detours(operator: Operator, situation: Situation) -> None:
    for remote in situation.history.detours:
        from skyiac.executor.storage import remove_detour

        try:
            remove_detour(remote, lambda message: operator.emit(Progress(message)))
        except SkyiacError as error:
            operator.emit(Warned(f"{remote.url}, which held uploads for queued nodes, is left: {error}"))


def _run_engine(operator: Operator, before: Situation, kept: Graph) -> None:
    from skyiac.engine import driver

    try:
        has_gaps = any(one.has_gaps and (one.target.market or is_data(one.task)) for one in before.clusters.values())
        may_go = approved_to_go(operator.stack, _deletions(before, kept), before)
        driver.apply(operator.stack, kept, settled(kept, ()), may_go, operator.emit, refresh=has_gaps, is_destroy=True)
    except EngineError as error:
        situation = operator.survey()
        nodes = [node for one in situation.clusters.values() for node in one.nodes_left]
        if not (rate := hourly_now(situation)) and not any(one.target.market for one in situation.clusters.values()):
            raise
        names = ", ".join(dict.fromkeys(node.name for node in nodes))
        price = f" at ${rate:,.2f} an hour" if rate else ""
        billing = f"Still there, and billing{price}: {names}." if nodes else "No node is left, but other resources are."
        raise SkyiacError(f"{error.details}\n{billing} The state is kept. Run `skyiac destroy` again.") from error


def _deletions(situation: Situation, kept: Graph) -> list[Step]:
    going = {name: cluster for name, cluster in situation.clusters.items() if name not in kept}
    return [Step(operation="delete", task=name, resource=one) for name in going for one in going[name].resources]


def _destroy_all_but_what_is_in_use(operator: Operator, situation: Situation, data: Graph) -> NoReturn:
    kept = {**situation.in_use, **situation.lasting, **data}
    if steps := _deletions(situation, kept):
        apply(operator, kept, steps, situation, {})
    users = [user for name in situation.in_use for user in situation.clusters[name].seen.used_by]
    raise SkyiacError(
        f"All is gone but {', '.join(situation.in_use).replace(':', ' ')}, which is in use by {first_few(users)}. "
        "Run `destroy` again when that work has ended or moved."
    )


def _forget(
    state: StackState, before: Situation, ask: Callable[[str], None], emit: Emit, lock_timeout: float
) -> Result:
    local = (cluster for cluster in before.clusters.values() if cluster.target.runs_on_this_machine)
    if here := [cluster.task for cluster in local if cluster.status != "DOWN"]:
        raise SkyiacError(f"{first_few(here)} is on this machine, and would be left running. Leave --forget out.")
    names = [resource.name for cluster in before.clusters.values() for resource in cluster.resources]
    emit(Warned(f"Nothing will be deleted. Whatever is left of {first_few(names)} goes on running, and billing."))
    ask(f"Forget stack {state.name}?")
    with operating(state, "destroy", emit, lock_timeout) as operator:
        state.ledger.append(DestroyRequested())
        for job in (job for jobs in state.ledger.snapshot().jobs.values() for job in jobs.values() if job.is_active):
            record_end(state, replace(job, status="LOST", detail=f"the stack was forgotten by {who()}"))
        state.set_checkpoint_aside()
        operator.survey()
        keyring.forget(state.owner)
        kept_uploads.drop_unused(state, (), ())
        state.ledger.append(Destroyed())
        operator.emit(Progress(f"Forgot stack {state.name}."))
    return Result(stack=state.name)


def _make_room(state: StackState, situation: Situation, emit: Emit) -> None:
    """Nothing can be recorded on a full disk, and the nodes may be what has filled it. So they go first."""
    emit(Warned("The disk is full, so the nodes are deleted first, with no hooks. Unfinished logs are lost."))
    for cluster in (one for one in situation.clusters.values() if not is_data(one.task)):
        cluster.target.sweep(state.owner, cluster.resources, keep=())
    state.ledger.append(DestroyRequested())
    for job in (job for task in situation.clusters for job in situation.active(task)):
        record_end(state, replace(job, status="CANCELLED", detail=f"the stack was destroyed by {who()}"))


def _end_jobs(operator: Operator) -> list[Job]:
    situation, reason = operator.survey(), f"the stack was destroyed by {who()}"
    cancelled = []
    for task, cluster in situation.clusters.items():
        if jobs := situation.active(task):
            cancelled += jobs
            operator.emit(Progress(f"cancelling job {', '.join(str(job.id) for job in jobs)}", task))
            try:
                with_second_try(partial(cancel_jobs, operator.stack, cluster, jobs, reason))
            except SkyiacError as error:
                operator.emit(Warned(f"Could not stop the jobs of {task} gently: {error}"))
    situation = operator.survey()
    if any(map(situation.active, situation.clusters)):  # one broken connection must not cost a job its logs
        situation = operator.survey()
    for job in (job for task in situation.clusters for job in situation.active(task)):
        record_end(operator.stack, replace(job, status="CANCELLED", detail=reason))
    return cancelled
