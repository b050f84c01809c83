"""Removes what the engine does not know of, and sees out the pods that it has deleted."""

import time
from collections.abc import Iterable, Mapping, Sequence

from skyiac.agent.node.waiting import backoff
from skyiac.errors import SkyiacError
from skyiac.graph import Resource
from skyiac.names import first_few
from skyiac.targets.kubernetes import names, stored
from skyiac.targets.kubernetes.api import api_for
from skyiac.targets.kubernetes.names import KUEUE, Address, Manifest
from skyiac.targets.kubernetes.secrets import uses_pull_secret

_KUEUE_SECONDS = 3
"""Kueue lets go of a group by itself only once all of its pods are going."""
_BEYOND_GRACE_SECONDS = 60


def clear(resources: Sequence[Resource]) -> bool:
    found = {}
    for resource, address in ((resource, Address.of(resource)) for resource in resources):
        if there := api_for(address.context).get(address):
            if _mark(there) != _mark(resource.inputs):
                raise SkyiacError(f"{address} is in the way, and is not marked as this stack's. Remove it, then retry.")
            found[address] = there
    _remove(found)
    return bool(found)


def sweep(owner: str, known: Sequence[Resource], keep: Sequence[Resource]) -> list[str]:
    mark, kept = names.owner_mark(owner), set(map(Address.of, keep))
    places = {Address.of(one).beside(one.inputs["kind"], "", one.inputs["apiVersion"]) for one in known}
    found = {
        place.beside(place.kind, one["metadata"]["name"], place.api_version): one
        for place in places
        for one in api_for(place.context).list(place, labelSelector=f"{names.OWNER}={mark}") or ()
    }
    going = {address: one for address, one in found.items() if address not in kept}
    _remove(going)
    pods = [one for one in known if one.type == names.POD]
    secrets = _secrets_of(pods) - _secrets_of(one for one in keep if one.type == names.POD)
    secrets |= {one.beside("Secret", names.deferred_job_secret(one.name)) for one in going if one.kind == "Pod"}
    for address in secrets:
        api_for(address.context).delete(address)
    return [str(address) for address, one in going.items() if "deletionTimestamp" not in one["metadata"]]


def _mark(thing: Manifest) -> str | None:
    mark: str | None = thing["metadata"].get("labels", {}).get(names.OWNER)
    return mark


def _secrets_of(pods: Iterable[Resource]) -> set[Address]:
    found = set()
    for pod, address in ((pod, Address.of(pod)) for pod in pods):
        found.add(address.beside("Secret", names.deferred_job_secret(address.name)))
        if uses_pull_secret(pod):
            found.add(address.beside("Secret", names.pull_secret(stored.cluster(pod))))
    return found


def _remove(things: Mapping[Address, Manifest]) -> None:
    """Returns once they are really gone."""
    for address in (address for address, thing in things.items() if "deletionTimestamp" not in thing["metadata"]):
        api_for(address.context).delete(address)
    grace = max((thing.get("spec", {}).get("terminationGracePeriodSeconds", 0) for thing in things.values()), default=0)
    started, delays, left = time.monotonic(), backoff(0.05, 0.5), dict(things)
    while left := {address: now for address, thing in left.items() if (now := _still_there(address, thing))}:
        waited = time.monotonic() - started
        if waited > grace + _BEYOND_GRACE_SECONDS:
            raise SkyiacError(f"Still there, and perhaps billing: {first_few(list(map(str, left)))}. {_why(left)}")
        for address, thing in left.items():
            _let_go(address, thing, of_kueue=waited > _KUEUE_SECONDS)
        time.sleep(next(delays))
    groups = {thing["metadata"]["labels"].get(names.GROUP_LABEL): address for address, thing in things.items()}
    for group, member in groups.items():
        _see_workload_out(member, group)


def _why(left: Mapping[Address, Manifest]) -> str:
    address, thing = next(iter(left.items()))
    if held := thing["metadata"].get("finalizers"):
        return f"It is held by {', '.join(held)}. Run the command again once that has let go."
    return (
        f"Its node, {thing['spec'].get('nodeName')}, does not answer. If that machine is off, run `kubectl -n "
        f"{address.namespace} delete pod {address.name} --force --grace-period=0`, and then this command again."
    )


def _still_there(address: Address, thing: Manifest) -> Manifest | None:
    now = api_for(address.context).get(address)
    return now if now and now["metadata"]["uid"] == thing["metadata"]["uid"] else None


def _let_go(address: Address, pod: Manifest, *, of_kueue: bool) -> None:
    """A pod still lasts as long as its containers do."""
    held = pod["metadata"].get("finalizers", []) if address.kind == "Pod" else []
    rest = [one for one in held if one != names.KEEP_OUTCOME and not (of_kueue and one.startswith(KUEUE))]
    if rest != held:
        api_for(address.context).patch_metadata(
            address, finalizers=rest, resourceVersion=pod["metadata"]["resourceVersion"]
        )


def _see_workload_out(near: Address, group: str | None) -> None:
    """It holds the quota and the group's name, and goes a moment after the last of its pods."""
    api, deadline = api_for(near.context), time.monotonic() + _KUEUE_SECONDS
    if not (group and api.kueue_version) or api.list(near.beside("Pod"), labelSelector=f"{names.GROUP_LABEL}={group}"):
        return
    address = near.beside("Workload", group, api.kueue_version)
    while api.list(address, if_allowed=True, fieldSelector=f"metadata.name={group}"):
        if time.monotonic() > deadline:
            api.delete(address, if_allowed=True)
            return
        time.sleep(0.1)
