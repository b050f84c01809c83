"""A task's objects, as the cluster has them now."""

from collections.abc import Sequence

from skyiac.graph import Deployed
from skyiac.targets.api.nodes import Node, Observation
from skyiac.targets.kubernetes import endings, names, stored, whereabouts
from skyiac.targets.kubernetes.api import api_for
from skyiac.targets.kubernetes.compare import edits
from skyiac.targets.kubernetes.names import Address, Manifest
from skyiac.targets.kubernetes.waits import Waits


def observe(resources: Sequence[Deployed]) -> Observation:
    pods = [resource for resource in resources if resource.type == names.POD]
    listed = _listed(pods) if len(pods) > 1 else {}
    live: dict[tuple[str, str], Manifest] = {}
    for resource, address in ((resource, Address.of(resource)) for resource in resources):
        found = listed.get(address) or api_for(address.context).get(address)
        # A pod that was made anew under the same name has none of the old one's jobs.
        is_pod, metadata = resource.type == names.POD, (found or {}).get("metadata", {})
        if found and (metadata["uid"] == stored.uid(resource) if is_pod else "deletionTimestamp" not in metadata):
            live[resource.key] = found
    if pods:
        whereabouts.check(pods[0], is_there=any(pod.key in live for pod in pods))
    waits = Waits(Address.of(pods[0])) if pods else None
    edited = {one.key: edits(one, live[one.key]) for one in resources if one.key in live}
    nodes = sorted((_node(pod, live.get(pod.key), waits) for pod in pods if waits), key=lambda node: node.rank)
    return Observation(
        nodes=nodes,
        leftovers=[node.resource for node in nodes if node.state == "gone" and node.resource.key in live],
        used_by=[name for one in resources if one.inputs["kind"] == "LocalQueue" for name in _others_in(one)],
        missing=[one for one in resources if one.type != names.POD and one.key not in live],
        edits={key: found for key, found in edited.items() if found},
        endpoints=_endpoints(resources, live),
    )


def _others_in(queue: Deployed) -> list[str]:
    address, mark = Address.of(queue), queue.outputs["metadata"].get("labels", {}).get(names.OWNER)
    api = api_for(address.context)
    workloads = api.list(address.beside("Workload", "", address.api_version), if_allowed=True) or []
    inside = [one for one in workloads if one["spec"].get("queueName") == address.name]
    unfinished = {one["metadata"]["name"] for one in inside if not endings.condition(one, "Finished")}
    pods = api.list(address.beside("Pod"), if_allowed=True, labelSelector=f"{names.OWNER}={mark}") if unfinished else []
    return sorted(unfinished - {pod["metadata"]["labels"].get(names.GROUP_LABEL) for pod in pods or ()})


def _listed(pods: Sequence[Deployed]) -> dict[Address, Manifest]:
    first = Address.of(pods[0])
    selector = f"{names.CLUSTER}={stored.cluster(pods[0])}"
    found = api_for(first.context).list(first, labelSelector=selector) or []
    return {first.beside("Pod", pod["metadata"]["name"]): pod for pod in found}


def _node(resource: Deployed, pod: Manifest | None, waits: Waits) -> Node:
    if pod is None:
        return stored.node(resource, state="gone", ending=endings.of_missing(resource))
    has_deferred_job = names.HAS_DEFERRED_JOB in pod["metadata"].get("annotations", {})
    address, state = pod["status"].get("podIP", ""), endings.container_state(pod)
    if (
        "terminated" in state
        or pod["status"]["phase"] in ("Succeeded", "Failed")
        or "deletionTimestamp" in pod["metadata"]
    ):
        return stored.node(
            resource, state="gone", address=address, ending=endings.of(resource, pod), has_deferred_job=has_deferred_job
        )
    if "running" in state and address:
        return stored.node(resource, state="up", address=address, has_deferred_job=has_deferred_job)
    return stored.node(resource, state="pending", wait=waits.of(pod), has_deferred_job=has_deferred_job)


def _endpoints(resources: Sequence[Deployed], live: dict[tuple[str, str], Manifest]) -> list[str] | None:
    doors = [one for one in resources if one.type == names.INGRESS]
    doors += [one for one in resources if one.type == names.SERVICE and one.inputs["spec"].get("ports")]
    if not doors:
        return None
    door = live.get(doors[0].key, {})
    given = door.get("status", {}).get("loadBalancer", {}).get("ingress", ())
    hosts = [one.get("hostname") or (f"[{one['ip']}]" if ":" in one["ip"] else one["ip"]) for one in given][:1]
    if doors[0].type == names.SERVICE:
        return [f"{host}:{port['port']}" for host in hosts for port in door["spec"]["ports"]]
    paths = (
        path["path"].partition("(")[0] for rule in doors[0].inputs["spec"]["rules"] for path in rule["http"]["paths"]
    )
    return [f"http://{host}{path}" for path in paths for host in hosts]
