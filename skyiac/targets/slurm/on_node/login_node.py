"""What a client may ask of a login node."""

from __future__ import annotations

import io
import os
import re
import shlex
import time
import zipfile
from pathlib import Path
from typing import Sequence

from skyiac.agent.node.paths import read_json, remove, write_json
from skyiac.agent.node.waiting import backoff
from skyiac.agent.protocol.wire import AgentError, Message
from skyiac.targets.hosts.on_node import abilities, data_folder
from skyiac.targets.hosts.on_node.folder import is_left, remove_if_empty, remove_tree
from skyiac.targets.hosts.on_node.serve import require_user, user
from skyiac.targets.slurm.on_node import images, scheduler
from skyiac.targets.slurm.on_node.layout import IMAGE, KEEPER, Allocation, filled_in
from skyiac.targets.slurm.on_node.scheduler import ENDED, QUEUE
from skyiac.targets.slurm.on_node.watching import look, see_out

_NODE_COLUMNS = ",".join(
    f"{name}:|" for name in ("NodeList", "Partition", "CPUs", "Memory", "StateLong", "Gres", "GresUsed")
)
_WHILE_ENDING_SECONDS, _ENDING_SECONDS = 0.5, 180

_cancelled_at: dict[str, float] = {}


def describe() -> Message:
    has_pyxis = "--container-image" in scheduler.run("srun", "--help").stdout
    return {
        "name": scheduler.cluster_name(),
        "user": user(),
        "version": scheduler.output_of("sinfo", "--version").split()[-1],
        "partition_list": scheduler.output_of("scontrol", "--all", "--oneliner", "show", "partition"),
        "node_list": scheduler.output_of("sinfo", "--all", "--Node", "--noheader", f"--Format={_NODE_COLUMNS}"),
        "programs": ["pyxis"] * has_pyxis + list(filter(images.find, ("enroot", "apptainer", "singularity"))),
    }


def root_in(workdir: str) -> str:
    """Without links, as a job's own folder is."""
    base = os.path.join(Path.home(), os.path.expanduser(filled_in(workdir)))
    if not os.access(base, os.W_OK | os.X_OK):
        raise AgentError(f"{base} is not a folder that you may write. Name one that all nodes share as the workdir.")
    return os.path.join(os.path.realpath(base), ".skyiac")


def _stack_folder(workdir: str, owner: str) -> Path:
    return Path(root_in(workdir), "allocations", owner)


def try_out(script: str) -> Message:
    """Submits nothing."""
    done = scheduler.run("sbatch", "--test-only", script=script)
    return {"refusal": scheduler.error_text_in(done) if done.returncode else None}


def pull(workdir: str, owner: str, image: str, runtime: str, login: Sequence[str]) -> None:
    images.pull(_stack_folder(workdir, owner), image, runtime, login)


def submit(inputs: Message, payload: bytes) -> Message:
    """`payload` is the code for the compute nodes."""
    stack = _stack_folder(inputs["workdir"], inputs["owner"])
    own = Allocation(stack / inputs["task"])
    _end(own)
    try:
        own.path.mkdir(mode=0o700, parents=True)
        zipfile.ZipFile(io.BytesIO(payload)).extractall(own.code)
        keeper = own.python("from skyiac.targets.slurm.on_node.keeper import main; main()")
        (own.path / KEEPER).write_text(f"exec {shlex.join([*keeper, str(own.path)])}\n")
        own.login_python.symlink_to(abilities.own_python())
        if inputs.get("puller"):
            images.provide(stack, inputs["image"], own.path / IMAGE)
        facts = {"allocationId": os.urandom(6).hex(), "user": user(), "folder": str(own.path)}
        # The allocation keeps this code, so a later release must not have to know where things are in it.
        facts["execProxy"] = shlex.join(own.python("from skyiac.targets.slurm.on_node.door import knock; knock()"))
        write_json(own.order, {**inputs, **facts, "userHome": str(Path.home())})
        answer = scheduler.output_of("sbatch", "--parsable", script=inputs["script"], cwd=str(own.path))
        job_id = re.findall(r"^\d+", answer, re.MULTILINE)[-1]
        write_json(own.job, {"id": job_id, "at": time.time()})
    except BaseException:
        _end(own)  # a submission that timed out may have been taken all the same
        raise
    return {**facts, "jobId": job_id}


def leave(folder: str, payload: bytes) -> None:
    aside = os.path.join(folder, "parcel.unfinished")
    with open(os.open(aside, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(payload)
    os.replace(aside, Allocation(folder).parcel)


def take_back(folder: str) -> None:
    remove(str(Allocation(folder).parcel))


def clear(workdir: str, owner: str, task: str, as_user: str | None) -> Message:
    """Repeat it while `ending`, so that many jobs end side by side. With `as_user` the job is known to have been."""
    require_user(as_user or user())
    own = Allocation(_stack_folder(workdir, owner) / task)
    was_there = own.path.exists()
    return {"was_there": was_there, "ending": _clear(own) if was_there or as_user else None}


def sweep(workdir: str, owner: str, keep: Sequence[str], images_kept: Sequence[str]) -> list[Message]:
    """Returns the orders of those that it has ended."""
    stack, found = _stack_folder(workdir, owner), []
    for own in (Allocation(path) for path in stack.glob("[!.]*") if path.name not in keep):
        order = read_json(own.order, {})
        found += [order] * _end(own)
    images.sweep(stack, images_kept)
    return found


def _end(own: Allocation) -> bool:
    """Returns once nothing of the job runs, and says whether it had to be cancelled."""
    delays, was_active = backoff(0.3, 10), False
    while own.path.exists() and _clear(own):
        was_active = True
        time.sleep(next(delays))
    return was_active


def _clear(own: Allocation) -> str | None:
    """Cancels its job, and names that until it has ended. Then it deletes the folder."""
    now, submitted_at = time.time(), read_json(own.job, {}).get("at")
    not_before = max(now - _WHILE_ENDING_SECONDS, submitted_at or now)
    name = read_json(own.order, {}).get("jobName")
    jobs = {} if os.path.exists(own.last_seen) else QUEUE.jobs_of(str(own.path), name, not_before)
    for job_id in (job_id for job_id, job in jobs.items() if job["state"] not in ENDED):
        if job_id not in _cancelled_at:
            scheduler.output_of("scancel", job_id)
            _cancelled_at[job_id] = now
        if now - _cancelled_at[job_id] > _ENDING_SECONDS:
            raise AgentError(f"job {job_id} is cancelled, but has not ended. Run the command again once it has.")
        return job_id
    remove_tree(own.path)
    remove_if_empty(own.path.parent, up_to=own.path.parents[2])
    return None


def delete_data(folder: str, owner: str) -> None:
    data_folder.delete(folder, owner)
    remove_if_empty(Path(folder).parent, up_to=Path(folder).parent.parent)


def has_gone(folder: str) -> bool:
    """One that only another user could see has not."""
    try:
        os.stat(folder)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def create_data(folder: str, owner: str) -> None:
    data_folder.create(folder, owner)


OPERATIONS = (
    *(describe, root_in, try_out, pull, submit, look, see_out, leave, take_back, clear, sweep, is_left),
    *(create_data, delete_data, has_gone, data_folder.is_anothers, data_folder.measure, images.is_there),
    *(abilities.why_no_fuse, abilities.is_a_folder),
)
