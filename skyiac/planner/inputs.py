"""Reads all that a plan depends on, once, so that what is applied is what was shown."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from skyiac import folders
from skyiac.engine.install import check_postgres_support
from skyiac.engine.stale_lock import wait_for_orphan
from skyiac.errors import Diagnostic, SkyiacError
from skyiac.events import Emit, ignore
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.observe.orphans import find_orphans
from skyiac.observe.snapshot import Look, observe
from skyiac.planner.draft import Drafter
from skyiac.planner.lookup import Reference, open_target
from skyiac.planner.node_settings import key_files, missing_key
from skyiac.planner.options import PlanOptions
from skyiac.planner.variables import check_variables, missing_secrets, secrets_of
from skyiac.planning.build import Draft
from skyiac.plans.file import Choices
from skyiac.spec.load import Loaded
from skyiac.spec.project import Project
from skyiac.spec.secret_files import SecretFiles, remember_secret_file
from skyiac.state import LOCK_TIMEOUT_SECONDS
from skyiac.state.approval import Approval
from skyiac.state.backend import Backend
from skyiac.state.secret_paths import secret_paths
from skyiac.state.stack import StackState
from skyiac.state.uploads import kept_manifest
from skyiac.uploads.manifest import Manifest
from skyiac.uploads.scan import Scanner

# CI steps that log in to a cloud write such a file into the checkout.
_CREDENTIAL_FILES = (
    "GOOGLE_APPLICATION_CREDENTIALS",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "PULUMI_CONFIG_PASSPHRASE_FILE",
)


@dataclass(frozen=True)
class Reading:
    """A stack's files and uploads, before anything is placed or observed."""

    path: Path
    loaded: Loaded
    stack: StackState
    manifests: Mapping[str, Manifest]


@dataclass(frozen=True)
class Inputs:
    stack: StackState
    snapshot: StackSnapshot
    draft: Draft
    manifests: Mapping[str, Manifest]
    secrets: Mapping[str, Mapping[str, str]] = field(repr=False)
    missing_secrets: Mapping[str, list[Diagnostic]]
    """By task. They are errors only if its job is to run."""


def read_inputs(
    target: Reference,
    options: PlanOptions,
    *,
    to_apply: bool,
    offline: bool = False,
    emit: Emit = ignore,
    lock_timeout: float = LOCK_TIMEOUT_SECONDS,
    look: Look | None = None,
) -> Inputs:
    """Raises every error in the input at once. Unless it is `to_apply`, it writes nothing and needs no secret."""
    reading = read_files(*open_target(target, options.stack, options.overrides, offline=offline), offline=offline)
    if to_apply and not reading.loaded.findings.errors:
        wait_for_orphan(reading.stack, emit, lock_timeout)
    return observed(reading, options, to_apply=to_apply, offline=offline, look=look)


def read_files(
    project: Project, path: Path, loaded: Loaded, *, offline: bool, stack: StackState | None = None
) -> Reading:
    stack = stack or _state_for(project, loaded, offline=offline)
    if approval := stack.approval():
        loaded.variable_files.update(project.root / file for file in approval.variable_files)
    loaded.variable_files.update(key_files(loaded))
    scanner = scanner_for(loaded, stack)
    for source in loaded.sources:
        check_variables(source, loaded.findings)
        scanner.scan(source)
    return Reading(path, loaded, stack, _manifests(loaded, stack, scanner))


def _manifests(loaded: Loaded, stack: StackState, scanner: Scanner) -> dict[str, Manifest]:
    """By task. Each continues the manifest that the task last ran with or, having no job, was last sent."""
    history, kept, manifests = stack.ledger.read(), cache(partial(kept_manifest, stack)), {}
    for task in loaded.tasks:
        now, synced = scanner.scan(task.source), history.synced.get(task.name)
        jobs = (job.created for job in reversed(history.jobs.get(task.name, {}).values()))
        last = next((job.manifest for job in jobs if job.job_kind == "run"), synced.manifest if synced else None)
        before = kept(last) if last and last != now.digest else None
        manifests[task.name] = now.continuing(before, task.spec.watch) if before else now
    return manifests


def _state_for(project: Project, loaded: Loaded, *, offline: bool) -> StackState:
    warnings = loaded.findings.warnings
    try:
        stack = StackState(project, loaded.name)
        folder = stack.backend.folder
        if offline and folder is None:
            raise SkyiacError("The state is not on this machine, and --base would compare with a git revision.")
    except SkyiacError as error:
        if not offline:
            raise
        warnings.append(Diagnostic(f"{error} This plan takes the stack to be new."))
        return without_state(project, loaded.name)
    is_in_ci = os.environ.get("CI", "").lower() not in ("", "0", "false")
    if is_in_ci and not offline and folder and (stack.backend.is_default or folder.is_relative_to(project.root)):
        message = "The state is on this CI machine alone, and what runs will be forgotten with it, but go on billing."
        warnings.append(Diagnostic(f"{message} Set backend.url in Pulumi.yaml to s3://, gs:// or postgres://."))
    return stack


def without_state(project: Project, name: str) -> StackState:
    return StackState(project, name, Backend(folders.cache() / "no-state"))


def drafter_for(reading: Reading, options: PlanOptions, snapshot: StackSnapshot, *, offline: bool) -> Drafter:
    stack = reading.stack
    return Drafter(
        project=stack.project,
        path=reading.path,
        loaded=reading.loaded,
        manifests=reading.manifests,
        owner=stack.owner,
        snapshot=snapshot,
        options=options,
        offline=offline,
        earlier_manifest=partial(kept_manifest, stack),
        seal=stack.seal,
    )


def observed(
    reading: Reading,
    options: PlanOptions,
    *,
    to_apply: bool,
    offline: bool = False,
    choices: Choices | None = None,
    look: Look | None = None,
) -> Inputs:
    stack, findings = reading.stack, reading.loaded.findings
    missing = [found for source in reading.loaded.sources for found in missing_secrets(source)]
    missing += [found for task in reading.loaded.tasks for found in missing_key(task, reading.loaded.base)]
    if not to_apply:
        findings.warnings += missing
    elif (findings.errors or not stack.exists) and not options.targets:
        findings.errors += missing
    if to_apply and not findings.errors:
        check_engine_can_open(stack)
        stack.backend.initialise()
    snapshot = look(stack) if look else observe(stack, offline=offline)
    drafter = drafter_for(reading, options, snapshot, offline=offline)
    return inputs_of(reading, replace(drafter, to_apply=to_apply, choices=choices))


def inputs_of(reading: Reading, drafter: Drafter) -> Inputs:
    stack, tasks, draft = reading.stack, reading.loaded.tasks, drafter.run()
    orphans = {} if drafter.offline or stack.lock_holder() else find_orphans(drafter.snapshot)
    return Inputs(
        stack=stack,
        snapshot=drafter.snapshot,
        draft=replace(draft, orphans=orphans),
        manifests=reading.manifests,
        secrets={task.name: secrets_of(task) for task in tasks},
        missing_secrets={
            one.name: missing_secrets(one.source) + missing_key(one, reading.loaded.base) for one in tasks
        },
    )


def scanner_for(loaded: Loaded, stack: StackState, also_left_out: Collection[Path] = ()) -> Scanner:
    skyiacs = filter(None, (stack.backend.folder, folders.home(), folders.cache()))
    credentials = (Path(file).resolve() for file in map(os.environ.get, _CREDENTIAL_FILES) if file)
    left_out = {*loaded.own_files, *loaded.variable_files, *also_left_out, *skyiacs, *credentials}
    for file in _files_with_secrets(loaded):
        remember_secret_file(file)
    return Scanner(loaded.base, stack.project.root, left_out, loaded.findings, SecretFiles(secret_paths(stack)))


def _files_with_secrets(loaded: Loaded) -> set[Path]:
    """An env file that has the value of a declared secret is a secret file too."""
    secrets = (found for source in loaded.sources if (found := source.get("secrets")))
    origins = {Path(value.file) for found in secrets for value in found.fields.values()}
    return {file for file in origins if file.resolve() in loaded.variable_files}


def own_files_of(stack: StackState, approval: Approval) -> list[Path]:
    return [stack.project.root / path for path in (*approval.own_files, *approval.variable_files)]


def check_engine_can_open(stack: StackState, emit: Emit = ignore) -> None:
    """For `up` and `destroy`, before they record anything. It writes nothing."""
    backend = stack.backend
    if backend.is_database:
        check_postgres_support()
    seal = stack.seal()
    if seal.key_url:
        from skyiac.engine import driver

        driver.try_key(stack, emit)
    elif seal.salt or not backend.folder:  # a new stack in a folder has a passphrase generated if need be
        stack.passphrase(seal)
