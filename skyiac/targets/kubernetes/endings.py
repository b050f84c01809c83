"""Why a pod has gone: tells preemption, eviction, lack of memory and deletion apart."""

import time
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from skyiac.errors import SkyiacError
from skyiac.graph import Deployed
from skyiac.targets.api.nodes import Cause, Termination
from skyiac.targets.kubernetes import names, stored
from skyiac.targets.kubernetes.api import api_for
from skyiac.targets.kubernetes.names import Address, Manifest

_seen: dict[str, Termination] = {}
"""By uid. A pod says why it is going only until it has gone."""


def seconds(stamp: str | None) -> float:
    """Now, for a stamp that is not there yet."""
    return datetime.fromisoformat(stamp).timestamp() if stamp else time.time()


def condition(thing: Manifest, kind: str) -> Manifest:
    return next((one for one in thing.get("status", {}).get("conditions", ()) if one["type"] == kind), {})


def container_state(pod: Manifest) -> Manifest:
    statuses = pod["status"].get("containerStatuses", ())
    return next((one["state"] for one in statuses if one["name"] == names.CONTAINER), {})


def events_of(near: Address, uid: str) -> list[Manifest]:
    """Oldest first. A cluster keeps them for about an hour."""
    found = api_for(near.context).list(near.beside("Event"), if_allowed=True, fieldSelector=f"involvedObject.uid={uid}")
    return sorted(found or (), key=_time_of)


def _time_of(event: Manifest) -> float:
    return seconds(event.get("lastTimestamp") or event.get("eventTime"))


def of(resource: Deployed, pod: Manifest) -> Termination | None:
    """None for a pod that ended itself, as autodown has it do."""
    ended, name = container_state(pod).get("terminated", {}), resource.name
    if ended.get("exitCode") == 0:
        return None
    has_started = bool(pod["spec"].get("nodeName")) and "waiting" not in container_state(pod)
    at = seconds(ended.get("finishedAt"))
    if "deletionTimestamp" in pod["metadata"]:
        at = min(
            at, seconds(pod["metadata"]["deletionTimestamp"]) - pod["metadata"].get("deletionGracePeriodSeconds", 0)
        )
    cause, reason = (
        _by_itself(pod, ended) or _disruption(pod) or _by_hand(pod) or _failure(Address.of(resource), pod, ended)
    )
    _seen[stored.uid(resource)] = ending = Termination(cause, f"{name} {reason}", at, has_started)
    return ending


def _by_itself(pod: Manifest, ended: Manifest) -> tuple[Cause, str] | None:
    message = ended.get("message", "").strip()
    if message.startswith("skyiac: "):
        return "failed_to_start", f"ended: {message.removeprefix('skyiac: ')}"
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        if '"sh"' in message:
            return "failed_to_start", "ended: the image has no shell. Use one with bash and Python 3.8 or newer"
        return "failed_to_start", f"could not start: {message}"
    if ended.get("reason") == "OOMKilled" and ended["exitCode"] == 137 and not _disruption(pod):
        return "out_of_memory", "ran out of memory. Raise resources.memory"
    return None


def _disruption(pod: Manifest) -> tuple[Cause, str] | None:
    by_kueue, by_cluster = condition(pod, "TerminationTarget"), condition(pod, "DisruptionTarget")
    if by_kueue.get("status") == "True":
        return _by_kueue(by_kueue.get("reason", ""), by_kueue.get("message", ""))
    said = (pod["status"].get("message") or by_cluster.get("message", "")).strip().rstrip(".")
    if by_cluster.get("reason") == "PreemptionByScheduler" or "node shutdown" in said:
        return "preempted", f"was preempted: {said}"
    if by_cluster.get("status") == "True" or pod["status"].get("reason") in ("Evicted", "DeadlineExceeded"):
        return "evicted", f"was evicted: {said}"
    return None


def _by_kueue(reason: str, said: str) -> tuple[Cause, str]:
    if "Preempted" in reason + said:
        return (
            "preempted",
            f"was preempted by Kueue{', for a task of higher priority' if 'prioritization' in said else ''}",
        )
    return "evicted", f"was evicted by Kueue: {said.rstrip('.')}"


def _by_hand(pod: Manifest) -> tuple[Cause, str] | None:
    return ("deleted", "was deleted") if "deletionTimestamp" in pod["metadata"] else None


def _failure(address: Address, pod: Manifest, ended: Manifest) -> tuple[Cause, str]:
    if ended:
        return "crashed", f"ended with exit code {ended['exitCode']}, as its first process was killed or failed"
    for status in pod["status"].get("initContainerStatuses", ()):
        if code := status["state"].get("terminated", {}).get("exitCode"):
            said = b""
            with suppress(SkyiacError):
                said = api_for(address.context).raw("GET", f"{address.path}/log", container=status["name"], tailLines=3)
            last = said.decode(errors="replace").strip()[-300:] or "it printed nothing"
            return "failed_to_start", f"ended: its init container {status['name']} exited with {code} ({last})"
    # After a reboot this can happen to a pod that has run for days.
    return "evicted", f"was refused by its node: {pod['status'].get('message', 'no reason was given')}"


def of_missing(resource: Deployed) -> Termination:
    uid = stored.uid(resource)
    if uid in _seen and _seen[uid].cause != "deleted":
        return _seen[uid]
    ending = _seen.get(uid) or Termination("deleted", f"{resource.name} was deleted")
    for event in events_of(Address.of(resource), uid):
        reason, said = event.get("reason"), event.get("message", "").strip().rstrip(".")
        found: tuple[Cause, str] | None = None
        if reason == "Stopped" and "kueue" in event.get("source", {}).get("component", "").lower():
            found = _by_kueue("", said)
        elif reason == "Preempted":
            found = "preempted", f"was preempted: {said}"
        elif reason in ("Evicted", "TaintManagerEviction", "ScaleDown") and not said.startswith("Cancelling"):
            found = "evicted", f"was evicted: {said}"
        if found:
            return replace(ending, cause=found[0], reason=f"{resource.name} {found[1]}", at=_time_of(event))
        if reason == "Killing" and ending.at is None:
            ending = replace(ending, at=_time_of(event))
    return ending
