"""This node's part of each job: it starts and stops runners as the head assigns them."""

from __future__ import annotations

import fcntl
import hmac
import json
import math
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

from ..logs import joblog
from ..node import processes
from ..node.paths import JobFiles, NodeState, StepFiles, is_locked, lock, read_json, remove, touch, write_json
from ..protocol.wire import AgentError, Message
from ..workdir import checkout

_QUOTED_BYTES = 500
_RUNNER_START_SECONDS = 10


def has_ended(step: StepFiles) -> bool:
    return os.path.exists(step.outcome) or not is_locked(step.running, against=fcntl.LOCK_SH)


def outcome(step: StepFiles) -> Message:
    """Waits for the step to end. A `code` of None means that nobody saw how it did."""
    os.close(lock(step.running, fcntl.LOCK_SH))
    found: Message | None = read_json(step.outcome)
    if found is None:
        processes.kill_all(processes.STEP_VARIABLE, step.script)
        return {"code": None, "reason": "the process that watched over the script was killed"}
    return found


def stop(step: StepFiles, grace: float | None = None) -> None:
    """`grace` is the seconds from SIGTERM to SIGKILL, if not the usual ones."""
    if not os.path.exists(step.stop):
        with suppress(OSError):
            if grace:
                write_json(step.grace, grace)
        # A runner writes its pid and then looks for this file, so it gets one message or the other.
        # It is empty, so that a job that has filled the disk can still be stopped.
        touch(step.stop)
        if (pid := read_json(step.pid)) and not has_ended(step):
            processes.send({pid}, signal.SIGTERM)


def running_on(state: NodeState) -> list[StepFiles]:
    return [step for step in state.steps() if not has_ended(step)]


def outcomes_on(state: NodeState) -> list[Message]:
    """Of the steps that have ended, oldest first."""
    in_order = sorted(
        state.steps(), key=lambda step: (int(os.path.basename(step.job.folder)), step.phase == "run", step.restart)
    )
    return list(filter(None, (read_json(step.outcome) for step in in_order)))


def forget_false_starts(state: NodeState) -> None:
    """For a new daemon. If the last one died before a runner had its order, that script has not run, and still may."""

    def has_no_trace(step: StepFiles) -> bool:
        return not any(map(os.path.exists, (step.outcome, step.pid, step.began)))

    deadline = time.monotonic() + _RUNNER_START_SECONDS
    for step in state.steps():
        while has_no_trace(step) and not has_ended(step) and time.monotonic() < deadline:
            time.sleep(0.02)
        if has_ended(step) and has_no_trace(step):
            remove(step.running)


def name_of(assignment: Message) -> tuple[int, str, int, int]:
    """By which a step's outcome is reported."""
    return assignment["job"], assignment["phase"], assignment["rank"], assignment["restart"]


class Steps:
    def __init__(self, state: NodeState) -> None:
        self._state = state
        self._lock = threading.Lock()
        self._private: dict[int, Message] = {}
        """By job: its secrets and the client's proxy settings, which never reach the disk."""
        self._assigned: dict[tuple[int, str, int, int], StepFiles] = {}
        self._in_hooks = threading.Lock()
        self._digest_key = os.urandom(32)
        self.boot = os.urandom(8).hex()
        """Differs each time that the agent starts, as it does whenever the node has restarted."""

    @property
    def is_busy(self) -> bool:
        return not all(map(has_ended, list(self._assigned.values())))

    def stage(
        self, spec: Message, secrets: dict[str, str], environment: dict[str, str], logins: dict[str, str]
    ) -> None:
        """Takes what a job needs, ahead of its turn. A repeat changes nothing but the secrets."""
        job = self._state.job(spec["id"])
        os.makedirs(job.logs, exist_ok=True)
        if not os.path.exists(job.spec):
            write_json(job.spec, spec)
        elif read_json(job.spec).get("uid") != spec.get("uid"):
            raise AgentError(f"The node has another job {spec['id']} already. Run the command again.")
        self._private[spec["id"]] = {"secrets": secrets, "environment": environment, "logins": logins}

    def secrets_of(self, job_id: int) -> dict[str, str]:
        return dict(self._private.get(job_id, {}).get("secrets", {}))

    def forget(self, job_id: int) -> None:
        self._private.pop(job_id, None)

    def apply(self, assignments: list[Message]) -> list[StepFiles]:
        """Makes the running steps match. No step is ever started twice."""
        with self._lock:
            wanted = {
                name_of(one): StepFiles(self._state.job(one["job"]), one["phase"], one["restart"])
                for one in assignments
            }
            for key in self._assigned.keys() - wanted.keys():
                if not has_ended(self._assigned[key]):
                    stop(self._assigned[key])
            self._assigned = wanted
            for assignment, step in zip(assignments, wanted.values()):
                os.makedirs(step.job.logs, exist_ok=True)
                if assignment["stop"]:
                    stop(step, assignment["grace"])
                if not os.path.exists(step.running):
                    self._start(step, assignment)
            return list(wanted.values())

    def run_hooks(self, event: str) -> Message:
        """Returns what there is to say of those that failed, and of files that have not reached their bucket."""
        with self._in_hooks:  # so that nobody deletes the node under the hooks of a preemption
            return self._run_hooks(event)

    def _run_hooks(self, event: str) -> Message:
        settings, failures, unsent = self._state.settings(), [], []
        for hook in (hook for hook in settings["hooks"] if event in hook["events"]):
            if not hook["run"]:
                unsent += self._wait_for_storage(hook["timeout"])
                continue
            os.makedirs(self._state.hooks, exist_ok=True)
            job = JobFiles(os.path.join(self._state.hooks, f"{len(os.listdir(self._state.hooks)) + 1}"))
            os.makedirs(job.logs)
            _link_logs(job, f"{event}-hook-{os.path.basename(job.folder)}")
            step = StepFiles(job, "run")
            self._spawn(step, hook["run"], {"rank": 0, "exports": settings["envs"]}, {})
            timer = threading.Timer(hook["timeout"], stop, [step])
            timer.start()
            code = outcome(step)["code"]
            timer.cancel()
            if code != 0:
                how = "did not run to its end" if code is None else f"exited with {code}"
                how = f"passed its limit of {hook['timeout']} s" if os.path.exists(step.stop) else how
                last = joblog.read_stream(job.logs, "run", 0, max(0, joblog.total_bytes(job.logs) - _QUOTED_BYTES))
                failures.append(f"{how}: {last.decode(errors='replace').strip() or 'it printed nothing'}")
        return {"failures": failures, "unsent": unsent}

    def _wait_for_storage(self, seconds: float) -> list[str]:
        """A job that was cancelled may still be saving its artifacts."""
        from ..storage.attachments import drain_all

        deadline = time.monotonic() + seconds
        while self.is_busy and time.monotonic() < deadline:
            time.sleep(0.2)
        problems = drain_all(self._state, deadline, print, is_last=True)
        if problems:
            self._leave_word(problems)
        return problems

    def _leave_word(self, problems: list[str]) -> None:
        """With autostop no client is there to hear it, so it goes at the end of the last job's log."""
        with suppress(OSError, IndexError):
            log = joblog.LogWriter(
                self._state.job(self._state.job_ids()[-1]).logs, "run", self._state.settings()["rank"]
            )
            log.append("".join(f"skyiac: {problem}.\n" for problem in problems).encode())

    def _start(self, step: StepFiles, assignment: Message) -> None:
        spec = read_json(step.job.spec)
        private = self._private.get(assignment["job"], {})
        if spec is None:
            _end_at_once(step, 1, "the node was replaced after the job was submitted")
        elif spec["secret_names"] and not private:
            _end_at_once(step, 1, "the agent restarted, and secrets are kept in its memory only")
        else:
            _link_logs(step.job, f"job-{spec['id']}")
            contract = _contract(spec, assignment)
            order = {
                "rank": assignment["rank"],
                "environment": contract,
                "exports": {**contract, **spec["envs"]},
                "prelude": checkout.script(spec.get("checkout")),
                "setup_key": spec["setup_key"] + self._digest_of(private.get("secrets", {})),
                "force_setup": spec["force_setup"],
                "boot": self.boot,
                "uid": spec.get("uid", ""),
                "first_attempt": spec.get("first_attempt"),
                "job": spec["id"],
                "run_of_task": spec["id"] if spec["setup_key"] else None,
                "artifacts": spec.get("artifacts", []),
                "preface": assignment["preface"] if assignment["rank"] == 0 else "",
            }
            self._spawn(step, spec[step.phase], order, private)

    def _digest_of(self, secrets: Message) -> str:
        """A setup may have logged in with one. The key is in memory only, so the digest gives no secret away."""
        return hmac.new(self._digest_key, json.dumps(sorted(secrets.items())).encode(), "sha256").hexdigest()

    def _spawn(self, step: StepFiles, script: str, order: Message, private: Message) -> None:
        running = lock(step.running, fcntl.LOCK_EX)
        try:
            order = {
                "script": script,
                "folder": step.job.folder,
                "phase": step.phase,
                "restart": step.restart,
                "running": running,
                "settings": self._state.settings(),
                "secrets": private.get("secrets", {}),
                "logins": private.get("logins", {}),
                "environment": {},
                "job": None,
                "run_of_task": None,
                "artifacts": [],
                "preface": "",
                **order,
            }
            runner = subprocess.Popen(
                self._state.command("runner"),
                stdin=subprocess.PIPE,
                pass_fds=[running],
                env={**private.get("environment", os.environ), processes.STEP_VARIABLE: step.script},
                start_new_session=True,
            )
        except OSError as error:
            write_json(step.outcome, {"code": 127, "reason": f"the script could not start: {error}"})
        else:
            threading.Thread(target=runner.communicate, args=(json.dumps(order).encode(),), daemon=True).start()
        finally:
            os.close(running)


def _end_at_once(step: StepFiles, code: int, reason: str | None) -> None:
    write_json(step.outcome, {"code": code, "reason": reason})
    os.close(lock(step.running, fcntl.LOCK_SH))


def _link_logs(job: JobFiles, name: str) -> None:
    with suppress(OSError):  # a convenience, in a folder that belongs to the user
        os.makedirs(os.path.expanduser("~/sky_logs"), exist_ok=True)
        os.symlink(job.logs, os.path.expanduser(f"~/sky_logs/{name}"))


def _contract(spec: Message, assignment: Message) -> dict[str, str]:
    """The variables that SkyPilot gives a script."""
    prefix = "SKYPILOT_SETUP_" if assignment["phase"] == "setup" else "SKYPILOT_"
    variables = {
        **spec["variables"],
        "PYTHONUNBUFFERED": "1",
        "SKYPILOT_NUM_NODES": str(spec["num_nodes"]),
        prefix + "NODE_RANK": str(assignment["rank"]),
        prefix + "NODE_IPS": "\n".join(assignment["addresses"]),
        prefix + "NUM_GPUS_PER_NODE": str(math.ceil(spec["gpus"])),
    }
    if assignment["phase"] == "run":
        variables["SKYPILOT_INTERNAL_JOB_ID"] = str(spec["id"])
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(_device, assignment["gpus"]))
    return variables


def _device(gpu: str) -> str:
    granted = os.environ.get(processes.GRANTED_GPUS, "").split(",")
    return (dict(enumerate(granted)).get(int(gpu)) if gpu.isdigit() else None) or gpu
