"""The imperative door: always a new job, on nodes that are already up."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from skyiac.agent.protocol import operations as ops
from skyiac.errors import SkyiacError, in_reading_order
from skyiac.events import Emit, Warned, ignore
from skyiac.executor.connection import connected
from skyiac.executor.launch import SyncScope
from skyiac.lifecycle.saving import is_save_due, keeps_output
from skyiac.lifecycle.workloads import workload_of
from skyiac.names import printable
from skyiac.observe.follow import follow_to_the_end
from skyiac.observe.reports import Result
from skyiac.planner.inputs import own_files_of, scanner_for
from skyiac.planner.lookup import Reference, only_task, open_stack, task_names, usable_cluster
from skyiac.planner.policy import enforce
from skyiac.planner.variables import check_variables, missing_secrets, overridden_matrix_envs, secrets_of
from skyiac.reconciler.locked_stack import lock_stack
from skyiac.reconciler.record import refresh
from skyiac.reconciler.submit import Submission
from skyiac.spec.load import Loaded, LoadedTask, load, load_command
from skyiac.spec.mounts import WORKDIR, is_url
from skyiac.spec.overrides import Overrides
from skyiac.spec.tree import Findings, Node
from skyiac.state.approval import Approval, ApprovedTask, JobSpec
from skyiac.state.entries import Synced
from skyiac.state.stack import StackState
from skyiac.uploads.manifest import Manifest

_FOR_UP_ONLY = ("setup", "file_mounts", "volumes", "artifacts", "config")
_RESOURCES_OF_A_JOB = ("accelerators", "priority", "any_of", "ordered")


def exec_job(
    task: Reference,
    command: str | Sequence[str] | None = None,
    *,
    file: Reference | None = None,
    overrides: Overrides | None = None,
    detach: bool = False,
    emit: Emit = ignore,
) -> Result:
    """Syncs the task's uploads, and runs a script, an argument list or a task file's `run` as a new job."""
    stack, name = open_stack(task)
    snapshot = refresh(stack)
    approved, cluster = usable_cluster(stack, snapshot, only_task(stack, task_names(stack, snapshot, name)))
    enforce(stack, snapshot, [approved])
    script = command if command is None or isinstance(command, str) else shlex.join(command)
    assert snapshot.last_approval
    known_secrets = sorted({secret for one in snapshot.last_approval.tasks for secret in one.job.secret_names})
    if file is not None and script is None:
        loaded = load(Path(file), stack.project, overrides, user_config=False, known_secrets=known_secrets)
    elif script and file is None:
        loaded = load_command(script, "command", stack.project, overrides or Overrides(), known_secrets=known_secrets)
    else:
        raise SkyiacError("Give either a task file or, after --, a command.")
    manifest = _uploads(loaded, stack, snapshot.last_approval, approved)
    spec = _job_spec(loaded, approved, approved.job.envs if file is None else {})
    for warning in in_reading_order(loaded.findings.warnings):
        emit(Warned(str(warning)))
    label = loaded.tasks[0].spec.name or (printable(" ".join(script.split())[:60]) if script else loaded.name)
    with connected(cluster.target, cluster.nodes) as connections, lock_stack(stack, "exec", emit) as locked:
        history = stack.ledger.read()
        if history.destroy:
            raise SkyiacError(
                f"{history.destroy.by} has asked to destroy stack {stack.name}, so the job was not started. "
                "Finish that with `skyiac destroy`, or keep the stack with `skyiac up --yes`."
            )
        submission = Submission(locked, approved, cluster, connections)
        if (
            manifest.uploads
            and _sync(submission, manifest, approved, loaded, stack.project.root / snapshot.last_approval.base)
            and (synced := history.synced.get(approved.name))
        ):
            stack.ledger.append(Synced(task=synced.task, cluster=synced.cluster, serial=synced.serial, manifest=""))
        if approved.job.setup not in (None, ":") and (why := connections[0].request(ops.SETUP({}))["outdated"]):
            again = (
                f"`skyiac up {stack.name}` runs it again" if approved.is_dev_box else "The task's next run repeats it"
            )
            emit(Warned(f"The setup of {approved.name} is out of date: {why}. {again}."))
        job = submission.submit(spec, secrets_of(loaded.tasks[0]), job_kind="exec", name=label)
    if detach:
        return Result.of(stack.name, [job], detached=True)
    result = follow_to_the_end(stack, job, emit, refresh)
    if keeps_output(approved) and approved.autostop and approved.autostop.down and not result.interrupted:
        _save_output(stack, approved.name, emit)
    return result


def _sync(submission: Submission, manifest: Manifest, task: ApprovedTask, loaded: Loaded, base: Path) -> bool:
    """Any other folder is laid over the task's workdir, and deletes nothing. The task's paths start at `base`."""
    sent = {one.destination: (loaded.base / Path(one.source).expanduser()).resolve() for one in manifest.uploads}
    own = ((one.destination, (base / Path(one.source).expanduser()).resolve()) for one in task.uploads)
    prune = [destination for destination, source in own if sent.get(destination) == source]
    spare = [mount.destination for mount in task.pin.mounts if mount.destination]
    scope = SyncScope(prune, spare, restore=False)
    manifest.freeze_grown()
    return submission.sync(manifest.outside(spare), scope)


def _save_output(stack: StackState, name: str, emit: Emit) -> None:
    """Until then, the timer cannot delete the nodes."""
    from skyiac.reconciler.save_output import save_or_stop, warning_of_unsaved_output

    with lock_stack(stack, "exec", emit) as locked:
        snapshot = locked.refresh()
        task, cluster = snapshot.approved_task(name), snapshot.cluster_of(name)
        if task and cluster and not snapshot.active(name) and is_save_due(task, cluster, snapshot):
            save_or_stop(locked, task, cluster, snapshot)
            if warning := warning_of_unsaved_output(stack.name, name, locked.refresh()):
                emit(Warned(warning))


def _uploads(loaded: Loaded, stack: StackState, approval: Approval, task: ApprovedTask) -> Manifest:
    """What the task was applied with, as it is now. A workdir of the job's own takes the place of the task's."""
    source = loaded.sources[0] if loaded.sources else Node({}, "")
    check_variables(source.without("file_mounts", "volumes"), loaded.findings)
    loaded.findings.errors += missing_secrets(source)
    workdir, mounts = source.get("workdir"), {}
    if workdir and (workdir.is_map or is_url(workdir.text)):
        loaded.findings.errors.append(source.says("`exec` cannot clone a workdir. Add --workdir FOLDER.", "workdir"))
    for upload in (one for one in task.uploads if not one.to_bucket and not workload_of(task).is_system):
        path, is_workdir = (
            stack.project.root / approval.base / Path(upload.source).expanduser(),
            upload.destination == WORKDIR,
        )
        if not (path.exists() or (is_workdir and workdir)):
            advice = (
                "Add --workdir FOLDER" if is_workdir else f"Put it back, or run `skyiac up {stack.name}` without it"
            )
            raise SkyiacError(
                f"{path}, which {task.name} uploads, is not there, so the job would run old files. {advice}. "
                f"`skyiac ssh {stack.name}/{task.name} -- COMMAND` runs with the files that the node has."
            )
        if is_workdir and path.is_dir():
            workdir = workdir or Node.of(str(path), approval.source)
        elif not is_workdir:
            mounts[upload.destination] = str(path)
    fields = {"file_mounts": Node.of(mounts, approval.source), **({"workdir": workdir} if workdir else {})}
    return scanner_for(loaded, stack, own_files_of(stack, approval)).scan(source.holding(fields))


def _job_spec(loaded: Loaded, approved: ApprovedTask, inherited_envs: dict[str, str]) -> JobSpec:
    findings = loaded.findings
    if not findings.errors and len(loaded.tasks) != 1:
        raise SkyiacError("`exec` takes a file with one task. Use `up` for a stack or a pipeline.")
    if not loaded.tasks:
        findings.raise_errors()
    task = loaded.tasks[0]
    spec, source = task.spec, task.source
    if not spec.run:
        findings.errors.append(source.says("is missing, so there is nothing to execute.", "run"))
    if spec.num_nodes > approved.job.num_nodes:
        message = f"is {spec.num_nodes}, but {approved.name} has {approved.job.num_nodes}. Ask for fewer."
        findings.errors.append(source.says(message, "num_nodes"))
    resources = source.get("resources")
    unused: list[tuple[str, ...]] = [(key,) for key in _FOR_UP_ONLY if source.get(key)]
    unused += [("resources", key) for key in resources.fields if key not in _RESOURCES_OF_A_JOB] if resources else []
    findings.warnings += [source.says("is skipped by `exec`; `up` applies it.", *path) for path in unused]
    findings.errors += overridden_matrix_envs(task, inherited_envs, approved.sweep)
    gpus = _gpus(task, approved, findings)
    findings.raise_errors()
    envs = {name: value for name, value in inherited_envs.items() if name not in spec.secrets}
    return JobSpec(
        run=spec.run,
        envs=envs | {name: value or "" for name, value in spec.envs.items()},
        secret_names=tuple(spec.secrets),
        num_nodes=spec.num_nodes,
        gpus=gpus,
        priority=spec.resources.requests[0].fields.priority,
    )


def _gpus(task: LoadedTask, approved: ApprovedTask, findings: Findings) -> float:
    there = {name.lower(): count for name, count in approved.pin.placement.gpus.items()}
    wanted = [request.accelerator for request in task.spec.resources.requests]
    for accelerator in wanted:
        if accelerator is None or accelerator.name.lower().startswith("tpu"):
            return 0
        count = sum(there.values()) if accelerator.is_by_memory else there.get(accelerator.name.lower(), 0)
        if count and accelerator.count <= max(1, count):  # a node with a fraction has the whole device
            return accelerator.count
    has = ", ".join(f"{name}:{count}" for name, count in (approved.pin.placement.accelerators or {}).items())
    message = f"asks for {wanted[0]}, but each node of {approved.name} has {has or 'none'}. Ask for that or less."
    findings.errors.append(task.source.says(message, "resources", "accelerators"))
    return 0
