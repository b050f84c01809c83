"""The steps of the GitHub workflow. A failure in one stack does not stop the step for the other stacks."""

import os
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from skyiac.ci import reviewed
from skyiac.ci.affected import affected_stacks
from skyiac.ci.comments import NO_PLAN, Comments, add_to_summary
from skyiac.ci.threads import PullRequest, Repository, github_event, required_variable, thread_of_this_run
from skyiac.commands.plan import plan
from skyiac.commands.up import up
from skyiac.errors import ExitCode, SkyiacError, worst
from skyiac.events import Emit, Planned, Progress, Warned
from skyiac.git import Revision
from skyiac.lifecycle.workloads import workload_named
from skyiac.planner.draft import draft_of
from skyiac.planner.folder_stacks import stack_named, stacks_of
from skyiac.planner.inputs import read_inputs
from skyiac.planner.options import PlanOptions
from skyiac.planner.plan_files import read_plan
from skyiac.plans.file import SavedPlan
from skyiac.spec.loading.load import load
from skyiac.spec.loading.overrides import Overrides
from skyiac.spec.models.schedule import last_due
from skyiac.spec.project import Project, find_project
from skyiac.state.approval import ApprovedTask
from skyiac.state.backend import Backend
from skyiac.views import markdown

_MANUAL_RUN_ADVICE = "To apply it as it is on this branch, run the workflow by hand, with `up` or `destroy`."


def _project() -> Project:
    if not (project := find_project()).is_declared:
        raise SkyiacError("There is no Pulumi.yaml here or above. Set working-directory, or run `skyiac init`.")
    return project


def _for_each_stack(names: Iterable[str], action: Callable[[str], ExitCode], emit: Emit) -> list[ExitCode]:
    codes = []
    for name in names:
        try:
            codes.append(action(name))
        except SkyiacError as error:
            emit(Warned(f"{name} failed: {error}"))
            add_to_summary(_failure_markdown(f"{name} failed", error))
            codes.append(ExitCode.ERROR)
    return codes


def _failure_markdown(title: str, error: SkyiacError, lines: int = 40) -> str:
    return f"### {markdown.text(title)}\n\n{markdown.block(str(error).splitlines(), most=lines)}"


def _options(project: Project, name: str, secret_file: Path | None = None) -> PlanOptions:
    """A scheduled stack's run key is its latest due date, so that a merge and the schedule start the same run."""
    file = project.stack_files().get(name)
    schedule = load(file, project, user_config=False).schedule if file else None
    overrides = Overrides(secret_file=secret_file, reviewed_secrets=())
    return PlanOptions(run_key=last_due(schedule, datetime.now(UTC)) if schedule else None, overrides=overrides)


def plan_pull_request(folder: Path, emit: Emit) -> ExitCode:
    """Plans each stack that the pull request changes, saves the plans in `folder`, and posts them as comments.

    The checkout must be the pull request merged into its base, so that the base is the first parent of HEAD.
    """
    project, request = _project(), github_event().get("pull_request")
    if not request:
        raise SkyiacError("`ci plan` is for GitHub's pull_request event. Elsewhere, use `plan --out` and `comment`.")
    is_a_fork = (request["head"].get("repo") or {}).get("full_name") != request["base"]["repo"]["full_name"]
    base = replace(Revision.named("HEAD^1", project.root), name=request["base"]["ref"])
    stacks, comments = affected_stacks(project, base), Comments(thread_of_this_run(None, emit), emit)

    def plan_stack(name: str) -> ExitCode:
        file = folder / f"{name}.plan"
        try:
            options = _options(project, name)
            shown = plan(name, options, offline=is_a_fork, destroy=stacks[name], out=file, base=base, emit=emit)
        # The comment is replaced, or the plan of an earlier commit would still look current.
        except SkyiacError as error:
            comments.post(project.name, name, _failure_markdown(f"{name} cannot be planned", error))
            raise
        emit(Planned(shown))
        comments.show(read_plan(file))
        return ExitCode.ERROR if shown.violations else ExitCode.DONE

    if outputs := os.environ.get("GITHUB_OUTPUT"):
        with open(outputs, "a", encoding="utf-8") as file:
            file.write(f"artifact={reviewed.artifact_name(project.name, request['head']['sha'])}\n")
    codes = _for_each_stack(stacks, plan_stack, emit)
    for name in comments.of(project.name).keys() - stacks.keys():
        comments.post(project.name, name, f"### Plan for {markdown.text(name)}\n\nThis no longer changes it.", NO_PLAN)
    if not stacks:
        emit(Progress("This pull request changes no stack."))
    return worst(codes)


def apply_merged(secret_file: Path | None, emit: Emit) -> ExitCode:
    """Applies the plans that the merged pull request's comments show, and nothing else."""
    project, repository = _project(), Repository(emit)
    before = github_event().get("before", "").strip("0") and github_event()["before"]
    affected = affected_stacks(project, Revision.named(before, project.root)) if before else {}
    merged = reviewed.merged_request(
        repository, required_variable("GITHUB_SHA", "`ci apply` is for GitHub's push event.")
    )
    files = reviewed.plan_files(repository, project.name, merged.head) if merged else {}
    plans = {name.removesuffix(".plan"): SavedPlan.decoded(raw, name) for name, raw in files.items()}
    comments = Comments(PullRequest(repository, merged.number if merged else 0), emit)

    def apply_stack(name: str) -> ExitCode:
        if merged is None:
            raise SkyiacError(f"it was changed with no pull request, so no plan was reviewed. {_MANUAL_RUN_ADVICE}")
        if name not in plans:
            why = "It came from a fork, or was merged before it was planned, or the plan has expired"
            raise SkyiacError(f"pull request {merged.number} left no plan for it. {why}. {_MANUAL_RUN_ADVICE}")
        shown = comments.of(project.name).get(name)
        if shown is None or shown.checksum != plans[name].checksum:
            raise SkyiacError(
                f"its saved plan is not the one in the comment, so it was not applied. {_MANUAL_RUN_ADVICE}"
            )
        try:
            code = _apply(plans[name], files[f"{name}.plan"], secret_file, emit)
        except SkyiacError as error:
            comments.add_outcome(project.name, name, _failure_markdown("The merge did not apply this", error, lines=2))
            raise SkyiacError(f"{error}\n{_MANUAL_RUN_ADVICE}") from error
        outcome = "**Applied, but a job has not succeeded.**" if code else "**Applied.**"
        comments.add_outcome(project.name, name, outcome)
        return code

    # Stacks whose `up` must stay attached come last, so that they do not delay the others.
    names = sorted({*plans, *affected}, key=lambda name: (name in plans and _must_stay_attached(plans[name]), name))
    if not names:
        emit(Progress("This push changes no stack."))
    return worst(_for_each_stack(names, apply_stack, emit))


def _must_stay_attached(saved: SavedPlan) -> bool:
    """True if a task starts later and the stack has no controller, so that only an attached `up` can start it."""
    tasks = saved.plan.tasks
    starts_later = any(
        task.has_work and (task.after or task.sweep or task.membership or task.action == "wait") for task in tasks
    )
    return starts_later and not any(workload_named(task.name).is_system for task in tasks)


def _apply(saved: SavedPlan, raw: bytes, secret_file: Path | None, emit: Emit) -> ExitCode:
    with tempfile.NamedTemporaryFile(suffix=".plan") as file:
        file.write(raw)
        file.flush()
        options = PlanOptions(overrides=Overrides(secret_file=secret_file))
        return up(file.name, options, detach=not _must_stay_attached(saved), emit=emit).exit_code


def apply_now(name: str, secret_file: Path | None, emit: Emit) -> ExitCode:
    """Applies the stack as it is in this checkout, without a reviewed plan."""
    project = _project()
    options = _options(project, name, secret_file)
    file = project.stack_files().get(name)
    tasks = load(file, project, user_config=False).tasks if file else ()
    must_stay_attached = any(task.after or task.sweep or task.spec.on_change == "wait" for task in tasks)
    must_stay_attached &= not any(workload_named(task.name).is_system for task in tasks)
    return up(name, options, yes=True, detach=not must_stay_attached, emit=emit).exit_code


def run_scheduled(secret_file: Path | None, emit: Emit) -> ExitCode:
    """Runs each stack whose schedule is due. Each due date is tried once, so a failing job is not repeated hourly."""
    project = _project()

    def run_if_due(name: str) -> ExitCode:
        if (key := _options(project, name).run_key) is None:
            return ExitCode.DONE
        state = stack_named(project, name)
        if state.ledger.read().destroy:
            emit(Progress(f"{name} has been destroyed, so its schedule is paused until it is applied again."))
            return ExitCode.DONE
        if (last := state.approval()) and f"--run-key {key}" in last.flags:
            emit(Progress(f"{name} has had its turn for {key}."))
            return ExitCode.DONE
        draft = draft_of(read_inputs(name, PlanOptions()))
        if last is None or _as_written(last.tasks, last.policies) != _as_written(draft.tasks, draft.approval.policies):
            raise SkyiacError(
                f"it differs from what was last applied, and a schedule applies no change. {_MANUAL_RUN_ADVICE}"
            )
        return apply_now(name, secret_file, emit)

    return worst(_for_each_stack(project.stack_files(), run_if_due, emit))


def _as_written(tasks: Iterable[ApprovedTask], policies: object) -> object:
    return {
        task.name: (task.written, task.job.setup, task.job.run, task.after, task.manifest) for task in tasks
    }, policies


def check_drift(emit: Emit) -> ExitCode:
    """Reports each applied stack whose resources differ from what this checkout describes."""
    project = _project()

    def check_stack(name: str) -> ExitCode:
        state = stack_named(project, name)
        if (last := state.approval()) is None or not state.ledger.read().is_live:
            return ExitCode.DONE
        if name not in project.stack_files() and not last.source.startswith("stacks/"):
            # The stack was started from somebody's own task file, not from this repository's stacks.
            return ExitCode.DONE
        key = next((flag.partition(" ")[2] for flag in last.flags if flag.startswith("--run-key ")), None)
        current_plan = plan(name, PlanOptions(run_key=key), destroy=name not in project.stack_files(), emit=emit)
        if not (current_plan.drift or current_plan.changes or current_plan.violations):
            emit(Progress(f"{name} has not drifted."))
            return ExitCode.DONE
        emit(Planned(current_plan))
        add_to_summary(markdown.plan_markdown(current_plan))
        return ExitCode.CHANGES

    codes = _for_each_stack(
        dict.fromkeys(stack.name for stack in stacks_of(project, Backend.of(project))), check_stack, emit
    )
    return worst(codes) or max(codes, default=ExitCode.DONE)
