"""Why a pod is not running yet, from its Workload, its status and its events."""

import re
import time
from functools import cached_property

from skyiac.spec.skypilot_names import QUEUE_LABEL
from skyiac.targets.api.nodes import Wait
from skyiac.targets.kubernetes import names
from skyiac.targets.kubernetes.api import api_for
from skyiac.targets.kubernetes.endings import condition, events_of, seconds
from skyiac.targets.kubernetes.names import KUEUE, Address, Manifest

_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|no match for platform", re.IGNORECASE)
_NO_ACCESS = re.compile(r"unauthorized|denied|forbidden|authorization failed|no basic auth", re.IGNORECASE)
_PASSES = re.compile(r"failed to sync|timed out|deadline exceeded")
_BY_AUTOSCALERS = ("TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp", "Nominated")
_SETTLING_SECONDS = 3
"""Younger pods have nothing to explain, and healthy groups draw a complaint from Kueue at first."""


class Waits:
    """For the pods of one group, at one moment."""

    def __init__(self, head: Address) -> None:
        self._head, self._api = head, api_for(head.context)
        self._explained: dict[str, str | None] = {}

    def of(self, pod: Manifest) -> Wait:
        created = seconds(pod["metadata"]["creationTimestamp"])
        if gates := [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]:
            is_queued = any(gate.startswith(KUEUE) for gate in gates)
            return Wait("admission", created, self._in_queue(pod) if is_queued else f"waiting at the gate {gates[0]}")
        scheduled = condition(pod, "PodScheduled")
        if pod["spec"].get("nodeName"):
            reason, is_terminal = self._starting(pod)
            return Wait("start", seconds(scheduled.get("lastTransitionTime")), reason, is_terminal)
        if QUEUE_LABEL in pod["metadata"].get("labels", {}):  # the time in the queue is another clock's
            created = seconds(condition(self._workload(pod) or {}, "Admitted").get("lastTransitionTime"))
        refusal = scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else ""
        said = (refusal.partition(" preemption:")[0].rstrip(". "), self._latest(pod, _BY_AUTOSCALERS))
        why = "; ".join(filter(None, said))
        return Wait("scheduling", created, f"waiting for a node: {why}" if why else "waiting for a node")

    @cached_property
    def _workloads(self) -> list[Manifest]:
        version = self._api.kueue_version
        return (version and self._api.list(self._head.beside("Workload", "", version), if_allowed=True)) or []

    def _workload(self, pod: Manifest) -> Manifest | None:
        group = pod["metadata"]["labels"].get(names.GROUP_LABEL)
        return next((one for one in self._workloads if one["metadata"]["name"] == group), None)

    def _in_queue(self, pod: Manifest) -> str:
        queue, workload = pod["metadata"]["labels"].get(QUEUE_LABEL), self._workload(pod)
        if workload is None:
            error_text = self._latest(pod, ("ErrWorkloadCompose",))
            return f"waiting for Kueue to take the pods into queue {queue}" + (f": {error_text}" if error_text else "")
        reserved = condition(workload, "QuotaReserved")
        if reserved.get("status") == "True":
            checks = [one for one in workload["status"].get("admissionChecks", ()) if one["state"] != "Ready"]
            said = ", ".join(f"{one['name']} ({one.get('message') or one['state']})" for one in checks)
            return f"waiting in queue {queue}, with its quota" + (f", for admission check {said}" if said else "")
        if re.match(r"LocalQueue \S+ doesn't exist", reserved.get("message", "")):
            return (
                f"waiting for queue {queue}, which does not exist in namespace {self._head.namespace}. "
                "Create it, or name another in kueue.local_queue_name"
            )
        line = [one for one in self._workloads if one["spec"].get("queueName") == queue and _is_pending(one)]
        line.sort(key=lambda one: (-one["spec"].get("priority", 0), one["metadata"]["creationTimestamp"]))
        place = f", position {line.index(workload) + 1} of {len(line)}" if workload in line else ""
        why = re.sub(r"couldn't assign flavors to pod set \w+: ", "", reserved.get("message", ""))
        if "> maximum capacity" in why:
            why += ". That is more than the queue's whole quota, so ask for less, or have it raised"
        return f"waiting in queue {queue}{place}" + (f": {why}" if why else "")

    def _starting(self, pod: Manifest) -> tuple[str, bool]:
        statuses = (*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ()))
        for status in (one for one in statuses if "waiting" in one["state"]):
            reason, said = (status["state"]["waiting"].get(key, "") for key in ("reason", "message"))
            image = status["image"]
            if reason in ("ErrImagePull", "ImagePullBackOff", "InvalidImageName"):
                if _NO_ACCESS.search(said):
                    remedy = "Check its name. For a private one, see Private registries in docs/kubernetes.md"
                    return f"the registry refuses the image {image} ({said.rpartition(': ')[2]}). {remedy}", True
                if reason == "InvalidImageName" or _NO_SUCH_IMAGE.search(said):
                    return f"the image {image} cannot be pulled ({said.rpartition(': ')[2]}). Check image_id", True
                return f"waiting for the image {image}, whose pull is being retried: {said.rpartition(': ')[2]}", False
            if reason in ("CreateContainerConfigError", "CreateContainerError") and not _PASSES.search(said):
                return f"the container cannot be made: {said}. Check pod_config", reason == "CreateContainerConfigError"
        latest = self._latest(pod, ("Pulling", "Pulled", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"))
        return "waiting for the pods to start" + (f": {latest}" if latest else ""), False

    def _latest(self, pod: Manifest, reasons: tuple[str, ...]) -> str | None:
        """One pod speaks for all that are at the same stage."""
        if reasons[0] not in self._explained:
            is_settled = time.time() - seconds(pod["metadata"]["creationTimestamp"]) > _SETTLING_SECONDS
            events = events_of(self._head, pod["metadata"]["uid"]) if is_settled else []
            last = next((event for event in reversed(events) if event.get("reason") in reasons), {})
            self._explained[reasons[0]] = None if last.get("reason") == "Pulled" else last.get("message")
        return self._explained[reasons[0]]


def _is_pending(workload: Manifest) -> bool:
    return all(condition(workload, name).get("status") != "True" for name in ("QuotaReserved", "Finished"))
