"""Checks the disk, the jobs' journal and skyiac's answers against the model. Each check names its rule."""

import json
import re
import time
from contextlib import suppress

import psutil

from tests.stateful.model import SECRET, UPLOAD, is_output
from tests.stateful.user import TIMEOUT_SECONDS, read_files
from tests.support import is_alive

AS_SHOWN = "Rule 1, what was shown is what happens"
ONLY_ITS_OWN = "Rule 2, skyiac touches only what it made"
AS_APPROVED = "Rule 3, a job runs once, with the files and values that were approved for it"
TRUE_SUCCESS = "Rule 4, success means success"
NO_LOSS = "Rule 5, output is never lost on skyiac's own initiative"
NO_HIDDEN_BILL = "Rule 6, nothing bills unseen, and the user can always end the bill"
NO_LEAK = "Rule 7, secrets reach the job and nothing else"
AS_DOCUMENTED = "The manual, by which this command works"


def require(condition, rule, error_text):
    if not condition:
        raise AssertionError(f"{rule}: {error_text}")


def exits_with(result, *codes, rule=AS_DOCUMENTED):
    rule = TRUE_SUCCESS if result.code == 0 else rule
    require(result.code in codes, rule, f"exit {result.code}, where {codes} would be right.\n{result.err}")


def after_step(user):
    if active := user.model.active:
        wait_for(user, active[0], lambda job: job.pid is not None)
    with user.new_journal_entries() as entries:
        take_in(user, entries)
        on_disk = read_files(user.machine.root)
    secrets_are_nowhere(user, on_disk)
    others_things_are_whole(user, on_disk)
    nodes_are_as_modelled(user)
    no_output_has_vanished(user, on_disk)
    # Otherwise `status` would always be the first command to meet a moved folder or a restored state.
    if user.commands - {"cp"}:
        status_is_true(user)


def read_journal(user):
    with user.new_journal_entries() as entries:
        take_in(user, entries)


def take_in(user, entries):
    for entry in entries:
        job = user.model.author_of(entry)
        require(job, AS_SHOWN, f"a job ran that no command reported: {entry['task_id']}")
        job_runs_once(job, entry)
        job_has_its_values(job, entry)
        job_sees_its_files(job, entry)
        user.model.record(entry, len(user.printed))


def wait_for(user, job, has_got_there):
    """Waits for the job's entry in the journal, and asks skyiac now and then in case the job never ran."""
    start = last_asked = time.monotonic()
    reported = None
    while True:
        read_journal(user)
        if has_got_there(job):
            return
        require(reported != "SUCCEEDED", TRUE_SUCCESS, f"{job} is reported as a success, but its script did not run")
        has_ended = reported in ("FAILED", "FAILED_SETUP", "CANCELLED", "LOST")
        require(not has_ended, AS_APPROVED, f"{job} is {reported}, though nothing should have ended it")
        require(time.monotonic() < start + TIMEOUT_SECONDS, AS_APPROVED, f"{job} makes no progress, and is {reported}")
        if time.monotonic() > last_asked + 5:
            reported = reported_states(status(user), job.node.task).get(job.id)
            last_asked = time.monotonic()
        time.sleep(0.02)


def job_runs_once(job, entry):
    if entry["event"] == "began":
        require(job.pid is None, AS_APPROVED, f"{job} began twice")
    else:
        require(job.state == "active", AS_APPROVED, f"{job} ran to its end after it had been {job.state}")


def job_has_its_values(job, entry):
    wanted = SECRET if job.has_secret else None
    require(entry["secret"] == wanted, NO_LEAK, f"{job} has the secret {entry['secret']}, and should have {wanted}")
    if job.command == "up" and entry["event"] == "began":
        require(entry["rate"] == job.settings.rate, AS_APPROVED, f"{job} has RATE={entry['rate']}")
        dependencies = (text for path, text in sorted(job.files.items()) if path.startswith("deps/"))
        tool = f"{job.settings.rate}\n{''.join(dependencies)}"
        require(entry["tool"] == tool, AS_APPROVED, f"setup left {entry['tool']!r} for {job}, and not {tool!r}")
        require(entry["has_helper"], AS_APPROVED, f"the process that setup starts is not there for {job}")


def job_sees_its_files(job, entry):
    for path, content in entry["saw"].items():
        require(SECRET not in (content or ""), NO_LEAK, f"{path} was uploaded for {job}")
        require(path in job.files or is_output(content), AS_APPROVED, f"{job} sees {path}, which is none of its files")
    for path in job.files:
        seen, right = entry["saw"].get(path), job.may_see(path)
        require(seen in right, AS_APPROVED, f"when {job} {entry['event']}, {path} held {seen!r} and not one of {right}")


def secrets_are_nowhere(user, on_disk):
    """The commands' output is on the disk too. Only the user's own files and the journal may hold the secret."""
    machine = user.machine
    allowed = {machine.marks / "journal", *(machine.cwd / path for path in user.model.folder)}
    for path, content in on_disk.items():
        require(SECRET.encode() not in content or path in allowed, NO_LEAK, f"the secret is in {path}")
        is_in_clear = UPLOAD.encode() in content and path.is_relative_to(machine.data / "state")
        require(not is_in_clear, NO_LEAK, f"an upload is in the state in clear, as {path}")
    for process in machine.processes():
        with suppress(psutil.Error):
            require(SECRET not in " ".join(process.cmdline()), NO_LEAK, f"the secret is an argument of {process}")


def others_things_are_whole(user, on_disk):
    for path, text in user.model.folder.items():
        require(on_disk.get(user.machine.cwd / path) == text.encode(), ONLY_ITS_OWN, f"the user's {path} has changed")
    if user.model.foreign:
        require(user.foreign_checkpoint() == user.model.foreign, ONLY_ITS_OWN, "the user's Pulumi stack has changed")


def nodes_are_as_modelled(user, rule=AS_SHOWN):
    node, marks = user.model.node, user.node_marks()
    expected = [node.mark] if node else []
    require(marks == expected, rule, f"the nodes are {marks}, and should be {expected}")
    for job in user.model.active:
        require(job.pid is None or is_alive(job.pid), rule, f"{job} was ended")


def nothing_runs(user, task):
    left = [process for process in user.machine.processes(node=f"/{task}-0/") if is_alive(process)]
    require(not left, NO_HIDDEN_BILL, f"processes of {task} are left: {left}")


def no_output_has_vanished(user, on_disk):
    model, places = user.model, {}
    for path, content in on_disk.items():
        if content.startswith(b"output-") and path.is_relative_to(user.machine.data):
            places.setdefault(content.decode(), []).append(path)
    for content, output in model.outputs.items():
        found, name = places.get(content, []), f"{output.path} of {output.node.task} ({content})"
        require(found or output.node.state == "discarded", NO_LOSS, f"{name} is nowhere")
        if output.node is not model.node:
            continue
        [home] = user.node_homes()
        if home / "sky_workdir" / output.path in found:
            output.last_in_place = len(user.printed)
            continue
        was_in_the_way = any(output.path in job.files for job in output.node.jobs)
        is_kept = any(path.is_relative_to(home / "sky_kept") for path in found)
        require(was_in_the_way and is_kept, NO_LOSS, f"{name} has left its place, and is at {found}")
        # The sync of a queued job comes after its command has returned, so only the job's log can tell of it.
        is_announced = any("sky_kept" in text for text in user.printed[output.last_in_place :])
        may_be_in_a_log = any(job.has_unread_log for job in output.node.jobs)
        require(is_announced or may_be_in_a_log, NO_LOSS, f"{name} was moved, and no command said so")
    for job in model.jobs:
        for path in job.artifacts:
            require(job.may_have_saved(path) & places.keys(), NO_LOSS, f"the artifact {path} of {job} is nowhere")


def status(user):
    result = user.run("status", "--format", "json", is_a_check=True)
    exits_with(result, 0, rule=NO_HIDDEN_BILL)
    return {task["name"]: task for stack in json.loads(result.out)["stacks"] for task in stack["tasks"]}


def reported_states(tasks, name):
    return {job["id"]: job["status"] for job in tasks[name]["jobs"]} if name in tasks else {}


def status_is_true(user):
    model, tasks = user.model, status(user)
    if model.is_node_unknown:
        return
    shown = tasks["train"]["status"] if "train" in tasks else "DOWN"
    real = model.node.state.upper() if model.node else "DOWN"
    require(shown == real, NO_HIDDEN_BILL, f"`status` has the node as {shown}, and it is {real}")
    reported = reported_states(tasks, "train")
    for job in model.node.jobs if model.node else []:
        state = reported.get(job.id)
        if job.state == "active":
            is_shown = state in ("INIT", "PENDING", "SETTING_UP", "RUNNING")
            require(is_shown, NO_HIDDEN_BILL if state is None else TRUE_SUCCESS, f"{job} is active, and not {state}")
        elif state is not None:
            require(state == job.state.upper(), TRUE_SUCCESS, f"{job} has {job.state}, and is reported as {state}")


def shown_for_node(plan):
    """The sign that a printed plan has for the node of `train`: `+`, `±`, `-`, `~`, or None."""
    found = re.search(r"^ +(\S) skyiac:local:Node train-0", plan, re.MULTILINE)
    return found[1] if found else None


def shown_as_cancelled(plan):
    found = re.search(r"^ +cancels +(.*)", plan, re.MULTILINE)
    return [int(number) for number in re.findall(r"\d+", found[1])] if found else []
