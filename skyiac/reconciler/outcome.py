"""The two ways in which a command leaves the loop, and what it then has to say."""

from skyiac.errors import ExitCode, SkyiacError, worst
from skyiac.events import JobChanged, Progress
from skyiac.lifecycle.phase import is_work_left
from skyiac.lifecycle.saving import why_held
from skyiac.names import CONTROLLER, first_few
from skyiac.observe.follow import follow_to_the_end
from skyiac.observe.reports import Result, forward_command, url_of
from skyiac.observe.wait import is_awaited
from skyiac.reconciler.loop import Loop
from skyiac.state.approval import ApprovedTask
from skyiac.state.history import History, Job
from skyiac.uploads.manifest import short_path


class GivenUpError(SkyiacError):
    """A task never got its nodes. All else that could be done has been."""


def follow(loop: Loop, before: History) -> Result:
    """Stays until nothing is left to do."""
    try:
        if loop.actions.save:
            loop.step()
        loop.run_while(loop.watch)
    except KeyboardInterrupt:
        _say_what_will_not_happen(loop)
        return _result(loop, interrupted=True)
    request = loop.snapshot.history.destroy
    if request and request != before.destroy:
        loop.warn(f"Stack {loop.stack.name} was destroyed by {request.by}. Nothing is rebuilt.")
    _say_what_will_not_happen(loop)
    return _result(loop)


def detach(loop: Loop) -> Result:
    """Stays only until the jobs that have their turn are submitted, or a controller has taken over."""
    loop.is_leaving = True
    loop.run_while(lambda: _must_stay(loop))
    for run in _new_runs(loop):
        if run.is_deferred or not run.is_active:
            loop.followers.emit(JobChanged(run))
    for task in (held_back := [] if _has_controller(loop) else loop.held_back()):
        loop.warn(
            f"{loop.too_large(task)}, so its job has NOT been submitted. The nodes keep their place, and "
            "end themselves an hour after they start. To detach, get the files from git or a bucket: "
            "name one in config.storage.bucket, write `workdir: {url: URL}`, or leave them out with .skyignore."
        )
    _say_what_will_not_happen(loop)
    result = _result(loop, detached=True)
    has_failed_attempt = not _has_controller(loop) and any(
        loop.actions.phases[task.name].has_turn
        for task in loop.tasks()
        if task.name in loop.snapshot.history.failed_attempts
    )
    code = worst([result.exit_code, *[ExitCode.NOT_FINISHED] * bool(held_back or loop.lacking or has_failed_attempt)])
    return result.model_copy(update={"exit_code": code})


def _has_controller(loop: Loop) -> bool:
    return (own := loop.actions.phases.get(CONTROLLER)) is not None and own.state == "READY"


def _must_stay(loop: Loop) -> bool:
    actions, clusters = loop.actions, loop.snapshot.clusters
    if _has_controller(loop) or not loop.steers:
        return False
    waits = ((task, clusters[task.name].wait) for task in loop.held_back())
    starting = [*actions.starting, *(task for task, wait in waits if wait and wait.stage == "start")]
    if (own := actions.phases.get(CONTROLLER)) and not own.is_over and CONTROLLER not in loop.lacking:
        starting += [task for task in loop.tasks() if task.name == CONTROLLER]
        if own.run and own.run.is_active and not own.run.is_deferred:
            loop.followers.add(own.run, quiet=True, on_the_side=True)
    for task in (task for task in starting if task.name in clusters and is_awaited(clusters[task.name])):
        loop.await_nodes(task)
    is_unplaced = loop.approval.retries_until_up and any(one.lacks_machines for one in actions.phases.values())
    return bool(starting) or is_unplaced


def _new_runs(loop: Loop) -> list[Job]:
    runs = (loop.actions.phases[task.name].run for task in loop.tasks() if task.name != CONTROLLER)
    return [run for run in runs if run and (run.task, run.id) not in loop.finished_before]


def _say_what_will_not_happen(loop: Loop) -> None:
    now, name = loop.actions.phases, loop.stack.name
    if loop.snapshot.history.destroy:
        return
    _warn_of_output(loop)
    if _has_controller(loop):
        given = {name for task in loop.tasks() if task.name == CONTROLLER for name in task.job.secret_names}
        needy = (
            task for task in loop.tasks() if now[task.name].is_pending or (task.recovery and not now[task.name].is_over)
        )
        if without := [task.name for task in needy if not given.issuperset(task.job.secret_names)]:
            loop.warn(
                f"The controller will not start or recover {first_few(without)}: controller.secrets lacks a secret."
            )
        if is_work_left(now):
            loop.followers.emit(
                Progress(f"The controller goes on with it. `skyiac logs {name}/{CONTROLLER}` shows how.")
            )
        return
    tasks = [task for task in loop.tasks() if task.name not in (CONTROLLER, *loop.lacking)]
    running = [task for task in tasks if now[task.name].state in ("RUNNING", "READY")]
    left = {
        "start": [task.name for task in tasks if now[task.name].is_pending and task not in loop.held_back()],
        "be recovered if it is lost": [task.name for task in running if task.recovery],
        "be ended with its group": [task.name for task in running if _is_auxiliary(task)],
        "be removed": [one for one in loop.approval.removed if one in loop.snapshot.clusters],
    }
    if undone := [f"{first_few(names)} will not {what}" for what, names in left.items() if names]:
        loop.warn(
            f"With no controller, {'; '.join(undone)}, unless `skyiac up {name}` or `skyiac reconcile {name} --watch` "
            "is running."
        )


def _warn_of_output(loop: Loop) -> None:
    for run in (run for run in _new_runs(loop) if run.unmatched):
        paths = first_few(list(map(short_path, run.unmatched)))
        loop.warn(
            f"Job {run.id} of {run.task} wrote nothing that matches the artifact {paths}. "
            "What it wrote in its workdir is saved before its nodes are deleted."
        )
    for task in (task for task in loop.tasks() if why_held(task.name, loop.snapshot)):
        from skyiac.reconciler.save_output import warning_of_held

        loop.warn(warning_of_held(loop.stack.name, task.name, loop.snapshot) or "")


def _is_auxiliary(task: ApprovedTask) -> bool:
    return task.membership is not None and not task.membership.is_primary


def _result(loop: Loop, *, detached: bool = False, interrupted: bool = False) -> Result:
    now, snapshot = loop.actions.phases, loop.snapshot
    tasks = [task for task in loop.tasks() if task.name != CONTROLLER]
    errors = [now[task.name].reason for task in loop.tasks() if now[task.name].outcome == ExitCode.ERROR]
    if (own := now.get(CONTROLLER)) and own.is_over and own.outcome == ExitCode.JOB_FAILED and detached:
        if own.run:
            follow_to_the_end(loop.stack, own.run, loop.followers.emit, tail=5)
        errors.append(f"The controller has failed. `skyiac logs {loop.stack.name}/{CONTROLLER}` has all its output.")
    if errors and not interrupted:
        going_on = any(snapshot.active(task.name) for task in tasks)
        raise GivenUpError("\n".join(errors) + " The other jobs go on." * going_on)
    codes, unstarted, fresh = [], [], _new_runs(loop)
    for task, phase in ((task, now[task.name]) for task in tasks):
        is_unstarted = phase.run is None and (phase.is_pending or (phase.state != "SUCCEEDED" and task.intent.pending))
        unstarted += [task.name] * is_unstarted
        if snapshot.history.destroy and (phase.is_pending or is_unstarted):
            codes.append(ExitCode.CANCELLED)
        # Detached, the code must not depend on how quickly a job that was just submitted happens to end.
        elif not detached or (phase.is_over and phase.run and phase.run not in fresh):
            codes.append(phase.outcome)
    urls = {task.name: url_of(task, snapshot) for task in tasks if now[task.name].state == "READY"}
    servers = ((task, task.job.server) for task in tasks if task.name in urls and task.job.server)
    forwards = {task.name: forward_command(loop.stack.name, task, server.port) for task, server in servers}
    result = Result.of(loop.stack.name, filter(None, (now[task.name].run for task in tasks)), interrupted=interrupted)
    facts = {"exit_code": worst(codes), "not_started": unstarted, "urls": urls, "port_forwards": forwards}
    return result.model_copy(update=facts)
