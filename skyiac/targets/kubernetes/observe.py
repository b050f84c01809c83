"""Observes a task's objects in the cluster, and explains why a pod is not running yet."""

import hashlib
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from skyiac import folders
from skyiac.agent.node.paths import read_json, write_json
from skyiac.graph import Deployed
from skyiac.spec.skypilot_names import QUEUE_LABEL
from skyiac.targets.api.nodes import Node, Observation, Wait
from skyiac.targets.kubernetes import names, termination
from skyiac.targets.kubernetes.client import api_for
from skyiac.targets.kubernetes.diff import edits
from skyiac.targets.kubernetes.names import KUEUE, Address, Manifest
from skyiac.targets.kubernetes.termination import condition, epoch_seconds, events_of
from skyiac.transport import UnreachableError

_NO_SUCH_IMAGE = re.compile(r"not found|manifest unknown|no match for platform", re.IGNORECASE)
_NO_ACCESS = re.compile(r"unauthorized|denied|forbidden|authorization failed|no basic auth", re.IGNORECASE)
_TRANSIENT = re.compile(r"failed to sync|timed out|deadline exceeded")
_BY_AUTOSCALERS = ("TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp", "Nominated")
_SETTLING_SECONDS = 3
"""The events of younger pods are not read, since Kueue briefly reports an error even for a healthy group."""


class Waits:
    """Explains why the pods of one group are waiting. It caches what it reads, so use one for each observation."""

    def __init__(self, head: Address) -> None:
        self._head, self._api = head, api_for(head.context)
        self._explained: dict[str, str | None] = {}

    def of(self, pod: Manifest) -> Wait:
        created = epoch_seconds(pod["metadata"]["creationTimestamp"])
        if gates := [gate["name"] for gate in pod["spec"].get("schedulingGates", ())]:
            is_queued = any(gate.startswith(KUEUE) for gate in gates)
            return Wait("admission", created, self._in_queue(pod) if is_queued else f"waiting at the gate {gates[0]}")
        scheduled = condition(pod, "PodScheduled")
        if pod["spec"].get("nodeName"):
            reason, is_terminal = self._starting(pod)
            return Wait("start", epoch_seconds(scheduled.get("lastTransitionTime")), reason, is_terminal)
        if QUEUE_LABEL in pod["metadata"].get("labels", {}):  # Time in the queue has its own timeout.
            created = epoch_seconds(condition(self._workload(pod) or {}, "Admitted").get("lastTransitionTime"))
        refusal = scheduled.get("message", "") if scheduled.get("reason") == "Unschedulable" else ""
        detail = (refusal.partition(" preemption:")[0].rstrip(". "), self._latest(pod, _BY_AUTOSCALERS))
        why = "; ".join(filter(None, detail))
        return Wait("scheduling", created, f"waiting for a node: {why}" if why else "waiting for a node")

    @cached_property
    def _workloads(self) -> list[Manifest]:
        version = self._api.kueue_version
        return (version and self._api.list(self._head.beside("Workload", "", version), if_allowed=True)) or []

    def _workload(self, pod: Manifest) -> Manifest | None:
        group = pod["metadata"]["labels"].get(names.GROUP_LABEL)
        return next((other for other in self._workloads if other["metadata"]["name"] == group), None)

    def _in_queue(self, pod: Manifest) -> str:
        queue, workload = pod["metadata"]["labels"].get(QUEUE_LABEL), self._workload(pod)
        if workload is None:
            error_text = self._latest(pod, ("ErrWorkloadCompose",))
            return f"waiting for Kueue to take the pods into queue {queue}" + (f": {error_text}" if error_text else "")
        reserved = condition(workload, "QuotaReserved")
        if reserved.get("status") == "True":
            checks = [check for check in workload["status"].get("admissionChecks", ()) if check["state"] != "Ready"]
            detail = ", ".join(f"{check['name']} ({check.get('message') or check['state']})" for check in checks)
            return f"waiting in queue {queue}, with its quota" + (f", for admission check {detail}" if detail else "")
        if re.match(r"LocalQueue \S+ doesn't exist", reserved.get("message", "")):
            return (
                f"waiting for queue {queue}, which does not exist in namespace {self._head.namespace}. "
                "Create it, or name another in kueue.local_queue_name"
            )
        line = [other for other in self._workloads if other["spec"].get("queueName") == queue and _is_pending(other)]
        line.sort(key=lambda other: (-other["spec"].get("priority", 0), other["metadata"]["creationTimestamp"]))
        place = f", position {line.index(workload) + 1} of {len(line)}" if workload in line else ""
        why = re.sub(r"couldn't assign flavors to pod set \w+: ", "", reserved.get("message", ""))
        if "> maximum capacity" in why:
            why += ". That is more than the queue's whole quota, so ask for less, or have it raised"
        return f"waiting in queue {queue}{place}" + (f": {why}" if why else "")

    def _starting(self, pod: Manifest) -> tuple[str, bool]:
        statuses = (*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ()))
        for status in (status for status in statuses if "waiting" in status["state"]):
            reason, detail = (status["state"]["waiting"].get(key, "") for key in ("reason", "message"))
            image = status["image"]
            if reason in ("ErrImagePull", "ImagePullBackOff", "InvalidImageName"):
                if _NO_ACCESS.search(detail):
                    remedy = "Check its name. For a private one, see Private registries in docs/kubernetes.md"
                    return f"the registry refuses the image {image} ({detail.rpartition(': ')[2]}). {remedy}", True
                if reason == "InvalidImageName" or _NO_SUCH_IMAGE.search(detail):
                    return f"the image {image} cannot be pulled ({detail.rpartition(': ')[2]}). Check image_id", True
                return (
                    f"waiting for the image {image}, whose pull is being retried: {detail.rpartition(': ')[2]}",
                    False,
                )
            if reason in ("CreateContainerConfigError", "CreateContainerError") and not _TRANSIENT.search(detail):
                return (
                    f"the container cannot be made: {detail}. Check pod_config",
                    reason == "CreateContainerConfigError",
                )
        latest = self._latest(pod, ("Pulling", "Pulled", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox"))
        return "waiting for the pods to start" + (f": {latest}" if latest else ""), False

    def _latest(self, pod: Manifest, reasons: tuple[str, ...]) -> str | None:
        """Returns the latest event message with one of `reasons`. One pod's events serve all pods at the same stage."""
        if reasons[0] not in self._explained:
            is_settled = time.time() - epoch_seconds(pod["metadata"]["creationTimestamp"]) > _SETTLING_SECONDS
            events = events_of(self._head, pod["metadata"]["uid"]) if is_settled else []
            last = next((event for event in reversed(events) if event.get("reason") in reasons), {})
            self._explained[reasons[0]] = None if last.get("reason") == "Pulled" else last.get("message")
        return self._explained[reasons[0]]


def _is_pending(workload: Manifest) -> bool:
    return all(condition(workload, name).get("status") != "True" for name in ("QuotaReserved", "Finished"))


def observe(resources: Sequence[Deployed]) -> Observation:
    pods = [resource for resource in resources if resource.type == names.POD]
    listed = _listed(pods) if len(pods) > 1 else {}
    live: dict[tuple[str, str], Manifest] = {}
    for resource, address in ((resource, Address.of(resource)) for resource in resources):
        found = listed.get(address) or api_for(address.context).get(address)
        # A pod that was recreated under the same name has none of the old pod's jobs, so pods are matched by uid.
        is_pod, metadata = resource.type == names.POD, (found or {}).get("metadata", {})
        if found and (metadata["uid"] == names.pod_uid(resource) if is_pod else "deletionTimestamp" not in metadata):
            live[resource.key] = found
    if pods:
        _check_same_cluster(pods[0], is_there=any(pod.key in live for pod in pods))
    waits = Waits(Address.of(pods[0])) if pods else None
    edited = {resource.key: edits(resource, live[resource.key]) for resource in resources if resource.key in live}
    nodes = sorted((_node(pod, live.get(pod.key), waits) for pod in pods if waits), key=lambda node: node.rank)
    return Observation(
        nodes=nodes,
        stale_records=[node.resource for node in nodes if node.state == "gone" and node.resource.key in live],
        used_by=[
            name
            for resource in resources
            if resource.inputs["kind"] == "LocalQueue"
            for name in _foreign_workloads(resource)
        ],
        missing=[resource for resource in resources if resource.type != names.POD and resource.key not in live],
        edits={key: found for key, found in edited.items() if found},
        endpoints=_endpoints(resources, live),
    )


def _foreign_workloads(queue: Deployed) -> list[str]:
    address, mark = Address.of(queue), queue.outputs["metadata"].get("labels", {}).get(names.OWNER)
    api = api_for(address.context)
    workloads = api.list(address.beside("Workload", "", address.api_version), if_allowed=True) or []
    inside = [workload for workload in workloads if workload["spec"].get("queueName") == address.name]
    unfinished = {
        workload["metadata"]["name"] for workload in inside if not termination.condition(workload, "Finished")
    }
    pods = api.list(address.beside("Pod"), if_allowed=True, labelSelector=f"{names.OWNER}={mark}") if unfinished else []
    return sorted(unfinished - {pod["metadata"]["labels"].get(names.GROUP_LABEL) for pod in pods or ()})


def _listed(pods: Sequence[Deployed]) -> dict[Address, Manifest]:
    first = Address.of(pods[0])
    selector = f"{names.CLUSTER}={names.cluster_of(pods[0])}"
    found = api_for(first.context).list(first, labelSelector=selector) or []
    return {first.beside("Pod", pod["metadata"]["name"]): pod for pod in found}


def _node(resource: Deployed, pod: Manifest | None, waits: Waits) -> Node:
    if pod is None:
        return names.node_of(resource, state="gone", termination=termination.termination_of_missing(resource))
    has_deferred_job = names.HAS_DEFERRED_JOB in pod["metadata"].get("annotations", {})
    address, state = pod["status"].get("podIP", ""), termination.container_state(pod)
    if (
        "terminated" in state
        or pod["status"]["phase"] in ("Succeeded", "Failed")
        or "deletionTimestamp" in pod["metadata"]
    ):
        return names.node_of(
            resource,
            state="gone",
            address=address,
            termination=termination.termination_of(resource, pod),
            has_deferred_job=has_deferred_job,
        )
    if "running" in state and address:
        return names.node_of(resource, state="up", address=address, has_deferred_job=has_deferred_job)
    return names.node_of(resource, state="pending", wait=waits.of(pod), has_deferred_job=has_deferred_job)


def _endpoints(resources: Sequence[Deployed], live: dict[tuple[str, str], Manifest]) -> list[str] | None:
    entry_points = [resource for resource in resources if resource.type == names.INGRESS]
    entry_points += [
        resource for resource in resources if resource.type == names.SERVICE and resource.inputs["spec"].get("ports")
    ]
    if not entry_points:
        return None
    entry_point = live.get(entry_points[0].key, {})
    given = entry_point.get("status", {}).get("loadBalancer", {}).get("ingress", ())
    hosts = [
        ingress.get("hostname") or (f"[{ingress['ip']}]" if ":" in ingress["ip"] else ingress["ip"])
        for ingress in given
    ][:1]
    if entry_points[0].type == names.SERVICE:
        return [f"{host}:{port['port']}" for host in hosts for port in entry_point["spec"]["ports"]]
    paths = (
        path["path"].partition("(")[0]
        for rule in entry_points[0].inputs["spec"]["rules"]
        for path in rule["http"]["paths"]
    )
    return [f"http://{host}{path}" for path in paths for host in hosts]


def _check_same_cluster(pod: Deployed, *, is_there: bool) -> None:
    """Raises if the pod is missing only because its context now leads to another cluster.

    The kubeconfigs of many clusters use the same context name, so this machine records where it last saw the pod.
    """
    context, file = Address.of(pod).context, folders.home() / "clusters" / names.cluster_of(pod)
    settings, before = api_for(context).configuration, read_json(str(file), {})
    # A cluster's address may change, as through a tunnel, but its certificate authority does not.
    authority = Path(settings.ssl_ca_cert).read_bytes() if settings.ssl_ca_cert else settings.host.encode()
    now = {"pod": names.pod_uid(pod), "authority": hashlib.sha256(authority).hexdigest(), "server": settings.host}
    if is_there and now != before:
        with suppress(OSError):
            folders.ensure_home()
            file.parent.mkdir(exist_ok=True)
            write_json(str(file), now)
    elif before.get("pod") == now["pod"] and before["authority"] != now["authority"]:
        raise UnreachableError(
            f"The context {context} no longer leads to the cluster that has {pod.name}, which was at "
            f"{before['server']}. Set KUBECONFIG to the file for that cluster."
        )
