"""Lists, starts, stops and deletes a task's instances, and reads its bucket."""

import shutil
import time
from collections.abc import Sequence
from typing import IO, Any

from skyiac.errors import SkyiacError
from skyiac.targets.aws.api import Api, RefusedError
from skyiac.targets.aws.names import INSTANCE
from skyiac.targets.vm import names
from skyiac.targets.vm.cloud import Access, Instance, State

_STATES: dict[str, State] = {
    "pending": "pending",
    "running": "up",
    "stopping": "stopping",
    "stopped": "stopped",
}
_ACTIONS = {"start": ("start", "running"), "stop": ("stop", "stopped"), "delete": ("terminate", "terminated")}
_LONGEST_WAIT_SECONDS = 1200


def api_for(access: Access) -> Api:
    return Api(access["region"], access["account"])


def _described(access: Access) -> list[dict[str, Any]]:
    tags = {names.OWNER: names.label(access["owner"]), names.CLUSTER: access["cluster"]}
    search = [{"Name": f"tag:{key}", "Values": [value]} for key, value in tags.items()]
    reservations = api_for(access).every("ec2", "describe_instances", "Reservations", Filters=search)
    return [one for reservation in reservations for one in reservation["Instances"]]


def instances(access: Access) -> list[Instance]:
    return [
        Instance(
            type=INSTANCE,
            id=one["InstanceId"],
            name=next((tag["Value"] for tag in one["Tags"] if tag["Key"] == "Name"), one["InstanceId"]),
            state=_STATES.get(one["State"]["Name"], "gone"),
            addresses=[(one.get("PrivateIpAddress", ""), one.get("PublicIpAddress", ""))],
            since=one["LaunchTime"].timestamp() if one["State"]["Name"] == "running" else None,
            was_preempted=one.get("StateReason", {}).get("Code") == "Server.SpotInstanceTermination",
        )
        for one in _described(access)
    ]


def power(access: Access, instances: Sequence[Instance], action: str) -> None:
    ids, (verb, state) = [str(instance.id) for instance in instances], _ACTIONS[action]
    if action == "start":
        _wait(access, [str(instance.id) for instance in instances if instance.state == "stopping"], "stopped")
    api_for(access).call("ec2", f"{verb}_instances", InstanceIds=ids)
    _wait(access, ids, state)


def _wait(access: Access, ids: Sequence[str], state: str) -> None:
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while ids:
        behind = [one for one in _described(access) if one["InstanceId"] in ids and one["State"]["Name"] != state]
        if not behind:
            return
        is_over = state != "terminated" and behind[0]["State"]["Name"] == "terminated"
        if is_over or time.monotonic() > deadline:
            raise SkyiacError(f"{behind[0]['InstanceId']} is {behind[0]['State']['Name']}, and not {state}.")
        time.sleep(1)


def objects(access: Access, prefix: str) -> list[str]:
    try:
        listed = api_for(access).every("s3", "list_objects_v2", "Contents", Bucket=access["bucket"], Prefix=prefix)
    except RefusedError as error:
        if error.code == "NoSuchBucket":
            return []
        raise
    return [one["Key"] for one in listed]


def download(access: Access, name: str, file: IO[bytes]) -> None:
    shutil.copyfileobj(api_for(access).call("s3", "get_object", Bucket=access["bucket"], Key=name)["Body"], file)
