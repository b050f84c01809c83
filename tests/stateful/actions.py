"""The kinds of step that a user takes. Each acts, tells the model, and checks what its commands answered.

What an action chooses depends only on the seed and the model, and never on timing, so a seed replays its scenario.
"""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tests.stateful import checks
from tests.stateful.checks import (
    AS_APPROVED,
    AS_SHOWN,
    NO_HIDDEN_BILL,
    NO_LOSS,
    ONLY_ITS_OWN,
    TRUE_SUCCESS,
    exits_with,
    require,
)
from tests.stateful.model import SECRET, Job, Node, Output
from tests.stateful.user import read_files

MOST_ACTIVE_JOBS = 3
UNKNOWN_NODE = "holds a node that has run jobs and that the state does not know"
JSON = ("--format", "json")


@dataclass(frozen=True)
class Action:
    name: str
    play: Callable
    weight: int
    is_possible: Callable


ACTIONS = []


def action(weight, when=lambda model: True):
    def register(function):
        ACTIONS.append(Action(function.__name__, function, weight, when))
        return function

    return register


def has_room(model):
    return len(model.active) < MOST_ACTIVE_JOBS


def train(user):
    """A stack can be named by its file too."""
    return user.random.choice(["train", "train.yaml"])


# Edits


@action(weight=9)
def edit(user):
    model, pick = user.model, user.random.choice
    kind = pick(["trainer", "trainer", "trainer", "notes", "dependency", "dependency", "add", "delete", "undo"])
    removable = sorted(path for path in model.uploads if "extra" in path or path == "ckpt.pt")
    if kind == "delete" and removable:
        path = f"src/{pick(removable)}"
        user.note(f"delete {path}")
        user.delete(path)
        return
    if kind == "undo" and model.earlier:
        path, text = model.earlier.popitem()
    elif kind == "dependency":
        path, text = "src/deps/base.txt", user.new_text()
    elif kind == "notes":
        path, text = "src/notes.txt", user.new_text()
    elif kind == "add":
        path, text = f"src/{pick(['deps', 'lib'])}/extra{pick('12')}.txt", user.new_text()
    else:
        path, text = "src/trainer.txt", user.new_text(pick(["", "", "annotate", "annotate", "fail"]))
    if path in model.folder:
        model.earlier[path] = model.folder[path]
    user.note(f"write {text!r} to {path}")
    user.write(path, text)


@action(weight=1)
def edit_task(user):
    settings = replace(user.model.settings, rate=str(user.number()))
    if user.chance(0.5):
        settings = replace(settings, python="python-b" if settings.python == "python-a" else "python-a")
    if user.chance(0.3):
        settings = replace(settings, has_artifacts=not settings.has_artifacts)
    user.note(f"write {settings} to train.yaml")
    user.model.settings = settings
    user.write_task()


@action(weight=1, when=has_room)
def put_secret_in_workdir(user):
    """The repository ignores `.env`. Any other file is a secret once one command has been given it as such."""
    use = user.random.choice(["ignored", "plan", "up"])
    path = "src/.env" if use == "ignored" else f"src/keys-{user.number()}.txt"
    user.note(f"write the secret to {path}")
    user.write(path, f"TOKEN={SECRET}\n")
    if use == "plan":
        exits_with(user.run("plan", "train.yaml", "--offline", "--secret-file", path), 0)
    elif use == "up":
        apply(user, "train.yaml", "--yes", "--secret-file", path)


# Jobs


@action(weight=8, when=has_room)
def up(user):
    model, flags = user.model, []
    if user.chance(0.6):
        edit(user)
    if model.active and user.chance(0.6):
        flags = ["--replace-running"]
    elif not model.active and user.chance(0.2):
        flags = ["--rerun", "--down"] if user.chance(0.3) else ["--rerun"]
    apply(user, "train.yaml", "--yes", "--secret", "TOKEN", *flags)


@action(weight=1, when=lambda model: not model.active)
def up_from_plan_file(user):
    """An edit after the plan must not reach the job."""
    edit(user)
    planned = user.run("plan", "train.yaml", "--out", "train.plan")
    exits_with(planned, 0)
    files = user.model.uploads
    if user.chance(0.4):
        edit(user)
    apply(user, "train.plan", "--secret", "TOKEN", files=files, plan=planned.out)


def apply(user, *arguments, files=None, plan=None):
    """Runs `up` for `train`. `files` and `plan` are those of a plan file."""
    model = user.model
    files, settings = files or model.uploads, model.settings
    is_attached = "--down" in arguments or (not model.active and user.chance(0.4))
    done = [] if "--rerun" in arguments else model.done_or_under_way(files, settings)
    must_skip = done == model.latest and not model.is_outcome_unknown
    with user.open_gate() if is_attached else nullcontext():
        result = user.run("up", *arguments, *JSON, *([] if is_attached else ["--detach"]))
    if is_rightly_refused(user, result, arguments, files, must_skip):
        if UNKNOWN_NODE in result.err:  # nothing else gets the user any further
            destroy(user)
        return
    exits_with(result, 0, 100)
    follow_plan(user, plan or result.err, arguments)
    [*_, reported] = json.loads(result.out)["jobs"]
    if job := model.known(reported):
        require(job in done, TRUE_SUCCESS, f"`up` answered with {job}, which does not stand for the task as it is now")
    else:
        require(not must_skip, AS_APPROVED, "`up` started a job that has succeeded or is under way")
        node = model.node or Node("train")  # with --down it has gone already
        node.state = "up"
        job = submit(user, reported, "up", node, files, settings)
    if "--down" in arguments:
        job.node.state, model.node = "discarded", None
    checks.read_journal(user)
    exits_with(result, job.exit_code if is_attached else 0)


def is_rightly_refused(user, result, arguments, files, must_skip):
    """Each refusal needs its cause in the model. The checks after the step find anything that it has changed."""
    model = user.model
    is_in_the_way = model.active and not must_skip and "--replace-running" not in arguments
    has_unknown_job = model.is_just_restored and any(job.is_forgotten for job in model.active)
    replaces_stopped_node = model.node and model.node.state == "stopped" and model.node.python != model.settings.python
    causes = {
        "Still under way": is_in_the_way,
        "which the plan did not know": has_unknown_job,
        UNKNOWN_NODE: model.is_node_unknown and model.node,
        "The plan is stale": files != model.uploads,
        "cannot be saved while they are not running": replaces_stopped_node,
    }
    if "which the plan did not know" in result.err:
        model.is_just_restored = False
    if result.code == 101:
        return model.is_outcome_unknown
    return result.code == 1 and any(holds and message in result.err for message, holds in causes.items())


def follow_plan(user, plan, arguments):
    """Lets the model's jobs end, and its node come and go, only as far as the printed plan and the flags allow."""
    model = user.model
    cancelled = [job for job in model.active if job.id in checks.shown_as_cancelled(plan)]
    require(not cancelled or "--replace-running" in arguments, AS_SHOWN, "`up` cancelled a job unasked")
    model.cancel(cancelled)
    sign, marks = checks.shown_for_node(plan), user.node_marks()
    if model.node and model.node.mark not in marks and (sign == "±" or "--down" not in arguments):
        require(sign == "±", AS_SHOWN, f"the node has gone, and the plan's sign for it was {sign}")
        require(not model.active, AS_SHOWN, "the node was replaced under a job that the plan did not cancel")
        # A stopped node cannot be read. It goes unsaved only if its task had artifacts, and `up` says so.
        has_artifacts = all(job.settings.has_artifacts for job in model.node.jobs if job.command == "up")
        is_announced = model.node.state == "stopped" and has_artifacts and "goes with its nodes" in user.printed[-1]
        model.lose_node("discarded" if is_announced else "removed")
    if marks and not model.node:
        require(sign in ("+", "±"), AS_SHOWN, f"a node was made, and the plan's sign for it was {sign}")
        model.node = Node("train", marks[0], model.settings.python)


def submit(user, reported, command, node, files, settings=None, has_secret=True):
    job = Job(reported["id"], reported["task_id"], reported["submitted_at"], command, node, files, settings, has_secret)
    require(job.id not in [other.id for other in node.jobs], AS_APPROVED, f"the node has had a {job} before")
    user.note(f"that is {job}")
    user.model.submit(job)
    return job


@action(weight=6, when=lambda model: model.node_is("up") and has_room(model))
def exec_(user):
    """A task file gets the secret, and a bare command does not."""
    model = user.model
    if user.chance(0.6):
        edit(user)
    is_attached, is_file = not model.active and user.chance(0.4), user.chance(0.3)
    what = ["train.yaml", "--secret", "TOKEN"] if is_file else ["--", user.script()]
    with user.open_gate() if is_attached else nullcontext():
        result = user.run("exec", "train", *JSON, *([] if is_attached else ["--detach"]), *what)
    exits_with(result, 0, 100)
    [reported] = json.loads(result.out)["jobs"]
    job = submit(user, reported, "exec", model.node, model.uploads, has_secret=is_file)
    checks.read_journal(user)
    exits_with(result, job.exit_code if is_attached else 0)


@action(weight=4, when=lambda model: model.active and not model.is_node_unknown)
def let_jobs_finish(user):
    with user.open_gate():
        for job in user.model.active:
            checks.wait_for(user, job, lambda job: job.state != "active")
            read_log(user, job)


def read_log(user, job):
    exits_with(user.run("logs", train(user), job.id), job.exit_code, rule=TRUE_SUCCESS)
    job.has_unread_log = False


@action(weight=2, when=lambda model: model.active and not model.is_node_unknown)
def cancel(user):
    job = user.random.choice(user.model.active)
    exits_with(user.run("cancel", train(user), job.id, "--yes"), 0, rule=NO_HIDDEN_BILL)
    user.model.cancel([job])
    read_log(user, job)


@action(weight=0, when=lambda model: not model.active)
def run_pipeline(user):
    """The second task starts after an edit, from the files in the state. skyiac releases the nodes of both."""
    files = user.model.uploads
    started = user.run("up", "chain.yaml", "--yes", "--rerun", "--detach", *JSON)
    exits_with(started, 0)
    [reported] = [job for job in json.loads(started.out)["jobs"] if job["task"] == "first"]
    jobs = [submit(user, reported, "pipeline", Node("first"), files, has_secret=False)]
    edit(user)
    checks.after_step(user)
    with user.open_gate():
        result = user.run("reconcile", "chain", "--watch", *JSON)
    exits_with(result, 0, 100)
    if "fail" not in files["trainer.txt"]:
        *_, reported = (job for job in json.loads(result.out)["jobs"] if job["task"] == "second")
        jobs.append(submit(user, reported, "pipeline", Node("second"), files, has_secret=False))
    checks.read_journal(user)
    exits_with(result, jobs[-1].exit_code)
    for job in jobs:
        require(not user.node_homes(job.node.task), NO_HIDDEN_BILL, f"the node of {job} was not released")
        job.node.state = "removed"
    job = user.random.choice(jobs)
    copied = copy_folder(user, f"chain/{job.node.task}", "out")
    wanted = {path: content for path, content in job.writes if path.startswith("out/")}
    require(copied == wanted, NO_LOSS, f"`cp` gave {copied} for {job}, which wrote {wanted}")


# Copies


def copy_folder(user, task, folder, *flags):
    """Returns the files that `cp` gave, by their paths on the node."""
    destination = user.new_path()
    result = user.run("cp", f"{task}:{folder}", destination, *flags)
    files = read_files(destination)
    require(result.code == 0 or not files, TRUE_SUCCESS, "`cp` failed, and left a part of the folder")
    return {f"{folder}/{path.relative_to(destination)}": content.decode() for path, content in files.items()}


@action(weight=2, when=lambda model: model.node_is("up"))
def cp_checkpoint_into_workdir(user):
    """The copy is an upload from now on, while jobs go on writing the original."""
    [home] = user.node_homes()
    with user.new_journal_entries() as entries:
        checks.take_in(user, entries)
        exits_with(user.run("cp", "train:ckpt.pt", "src"), 0)
        user.model.folder["src/ckpt.pt"] = original = (home / "sky_workdir/ckpt.pt").read_text()
    require((user.machine.cwd / "src/ckpt.pt").read_text() == original, TRUE_SUCCESS, "`cp` gave other bytes")


@action(weight=1, when=lambda model: model.node_is("up"))
def cp_to_node(user):
    source, content = user.new_path(), f"output-of-the-user-{user.number()}"
    source.write_text(content)
    exits_with(user.run("cp", source, f"train:out/{source.name}"), 0)
    user.model.outputs[content] = Output(user.model.node, f"out/{source.name}", len(user.printed))


def jobs_with_artifacts(model):
    ended = (job for job in model.jobs if job.command == "up" and job.state != "active")
    return [job for job in ended if job.settings.has_artifacts and not job.is_forgotten]


@action(weight=2, when=jobs_with_artifacts)
def cp_artifacts(user):
    job = user.random.choice(jobs_with_artifacts(user.model))
    copied = copy_folder(user, "train", "results", "--job", job.id)
    checks.read_journal(user)
    for path in copied.keys() | job.artifacts.keys():
        right = job.may_have_saved(path)
        require(copied.get(path) in right, NO_LOSS, f"`cp` gave {copied.get(path)} as {path} of {job}, not {right}")


# Nodes


@action(weight=1, when=lambda model: model.node_is("up"))
def stop(user):
    exits_with(user.run("stop", train(user), "--yes"), 0, rule=NO_HIDDEN_BILL)
    user.model.cancel(user.model.active)
    user.model.node.state = "stopped"
    checks.nothing_runs(user, "train")


@action(weight=8, when=lambda model: model.node_is("stopped"))
def start(user):
    exits_with(user.run("start", train(user), "--yes"), 0)
    user.model.node.state = "up"


@action(weight=1, when=lambda model: model.jobs)
def destroy(user):
    model = user.model
    exits_with(user.run("destroy", train(user), "--yes"), 0, rule=NO_HIDDEN_BILL)
    model.lose_node("discarded")
    model.latest, model.is_node_unknown, model.is_outcome_unknown = [None], False, False
    checks.nodes_are_as_modelled(user, NO_HIDDEN_BILL)
    checks.nothing_runs(user, "train")


def clean_up(user):
    """Ends each scenario: after `destroy --delete-data` nothing is left."""
    has_pipeline = any(job.command == "pipeline" for job in user.model.jobs)
    for stack in ("train.yaml", "chain.yaml") if has_pipeline else ("train.yaml",):
        exits_with(user.run("destroy", stack, "--yes", "--delete-data"), 0, rule=NO_HIDDEN_BILL)
    machine = user.machine
    left = [*machine.data.glob("nodes/*"), *machine.processes()]
    if not any(job.is_forgotten for job in user.model.jobs):  # a bucket that the state does not know is never deleted
        left += machine.data.glob("buckets/[!.]*")
    require(not left, NO_HIDDEN_BILL, f"`destroy` has left {left}")
    on_disk = read_files(machine.root)
    checks.secrets_are_nowhere(user, on_disk)
    checks.others_things_are_whole(user, on_disk)


# Folders and the state


@action(weight=1, when=lambda model: not model.is_project)
def init(user):
    exits_with(user.run("init", "--name", "platform"), 0)
    user.model.is_project = True


@action(weight=1)
def move_folder(user):
    machine = user.machine
    machine.cwd = machine.cwd.rename(machine.root / f"moved-{user.number()}")
    user.note(f"move the folder to {machine.cwd.name}")


@action(weight=1, when=lambda model: not model.is_node_unknown)
def back_up_state(user):
    user.model.back_up(user.new_path())
    user.copy_state(user.machine.data / "state", user.model.backup.folder)


@action(weight=2, when=lambda model: model.backup and len(model.jobs) > model.backup.job_count)
def restore_state(user):
    user.copy_state(user.model.backup.folder, user.machine.data / "state")
    user.model.restore()


@action(weight=1, when=lambda model: model.node)
def use_same_file_name_elsewhere(user):
    """skyiac may refuse, or make a second stack. Either way the first is not touched."""
    machine, own = user.machine, user.machine.cwd
    machine.cwd = user.new_path()
    user.note("in another folder, with another train.yaml:")
    machine.task("train", run="true")
    commands = user.random.choice([["destroy"], ["stop"], ["up", "destroy"]])
    for command in commands:
        user.run(command, "train.yaml", "--yes")
    machine.cwd = own
    checks.nodes_are_as_modelled(user, ONLY_ITS_OWN)


@action(weight=0, when=lambda model: model.is_project)
def use_name_of_own_pulumi_stack(user):
    """`init` has written stacks/dev.yaml. skyiac may refuse that stack, or keep clear of the user's `dev`."""
    if not user.model.foreign:
        user.apply_own_pulumi_program()
    user.run("up", "dev", "--yes", "--infra", "local")
    user.run("destroy", "dev", "--yes")
