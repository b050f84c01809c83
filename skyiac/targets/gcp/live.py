"""Lists, starts, stops and deletes a task's VMs or TPUs, and reads its bucket."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import IO, Any
from urllib.parse import quote

from skyiac.targets.gcp import api
from skyiac.targets.gcp.names import INSTANCE, TPU
from skyiac.targets.vm import names
from skyiac.targets.vm.cloud import Access, Instance, State

_STATES: dict[str, State] = {
    **dict.fromkeys(("RUNNING", "READY"), "up"),
    **dict.fromkeys(("STOPPING", "PENDING_STOP", "SUSPENDING", "DEPROVISIONING", "DELETING"), "stopping"),
    # For a VM, TERMINATED is stopped. A TPU that was taken back stays listed until it is deleted.
    **dict.fromkeys(("TERMINATED", "STOPPED", "SUSPENDED"), "stopped"),
    "PREEMPTED": "gone",
}
_STOPPING_SECONDS = 900


def _scope(access: Access) -> tuple[str, str]:
    service, places = ("TPU_V2", "locations") if access["isTpu"] else ("COMPUTE", "zones")
    return service, f"projects/{access['project']}/{places}/{access['zone']}"


def list_instances(access: Access) -> list[Instance]:
    (service, scope), own = (
        _scope(access),
        {names.OWNER: names.label(access["owner"]), names.CLUSTER: access["cluster"]},
    )
    if access["isTpu"]:
        listed = [one for page in api.pages(service, f"{scope}/nodes") for one in page.get("nodes", ())]
    else:
        pages = api.pages(service, f"{scope}/instances", filter=f"labels.{names.CLUSTER}={access['cluster']}")
        listed = [one for page in pages for one in page.get("items", ())]
    return [(_tpu if access["isTpu"] else _vm)(one) for one in listed if own.items() <= one.get("labels", {}).items()]


def _moment(written: str | None) -> float | None:
    return datetime.fromisoformat(written).timestamp() if written else None


def _vm(one: dict[str, Any]) -> Instance:
    state: State = _STATES.get(one["status"], "pending")
    interface = one["networkInterfaces"][0]
    return Instance(
        type=INSTANCE,
        id=str(one["id"]),
        name=one["name"],
        state=state,
        addresses=[(interface.get("networkIP", ""), (interface.get("accessConfigs") or [{}])[0].get("natIP", ""))],
        since=_moment(one.get({"up": "lastStartTimestamp", "stopped": "lastStopTimestamp"}.get(state, ""))),
    )


def _tpu(one: dict[str, Any]) -> Instance:
    hosts = one.get("networkEndpoints", ())
    return Instance(
        type=TPU,
        id=None,
        name=one["name"].rpartition("/")[2],
        state=_STATES.get(one["state"], "pending"),
        addresses=[(host.get("ipAddress", ""), host.get("accessConfig", {}).get("externalIp", "")) for host in hosts],
        was_preempted=one["state"] == "PREEMPTED",
        is_still_listed=one["state"] == "PREEMPTED",
    )


def power(access: Access, instances: Sequence[Instance], action: str) -> None:
    (service, scope), wanted = _scope(access), {one.name for one in instances}
    deadline = time.monotonic() + _STOPPING_SECONDS
    while any(one.state == "stopping" for one in instances) and time.monotonic() < deadline:
        time.sleep(1)
        instances = [one for one in list_instances(access) if one.name in wanted]
    operations = []
    for one in instances:
        path = f"{scope}/{'nodes' if access['isTpu'] else 'instances'}/{one.name}"
        if action == "delete":
            operations.append(api.call(service, "DELETE", path))
        elif access["isTpu"]:
            operations.append(api.call(service, "POST", f"{path}:{action}"))
        else:  # a VM with built-in disks does not stop without this
            query = {"discardLocalSsd": "true"} if action == "stop" else {}
            operations.append(api.call(service, "POST", f"{path}/{action}", **query))
    for operation in operations:
        api.finish(service, scope, operation)


def objects(access: Access, prefix: str) -> list[str]:
    bucket = access["bucket"]
    return [
        one["name"] for page in api.pages("STORAGE", f"b/{bucket}/o", prefix=prefix) for one in page.get("items", ())
    ]


def download(access: Access, name: str, file: IO[bytes]) -> None:
    bucket = access["bucket"]
    if answer := api.request("STORAGE", "GET", f"b/{bucket}/o/{quote(name, safe='')}", alt="media"):
        file.writelines(answer.iter_content(1 << 20))
