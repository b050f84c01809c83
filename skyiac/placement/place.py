"""Chooses where a task runs, and keeps that choice for as long as its request stays the same."""

from collections.abc import Sequence
from dataclasses import replace

from skyiac.errors import SkyiacError
from skyiac.names import digest
from skyiac.placement.candidates import Candidate, Field, gather
from skyiac.placement.fallbacks import fallbacks_for
from skyiac.spec.load import LoadedTask
from skyiac.spec.tree import Findings
from skyiac.targets.api.mounts import storage_inputs
from skyiac.targets.api.placement import PinnedPlacement, PlacementQuery, UnavailableError
from skyiac.targets.registry import TARGETS

# They reach the nodes over the transport, or concern the job, so they never move a task.
_NOT_INFRASTRUCTURE = {"autostop", "max_duration", "job_recovery", "priority"}
_ALREADY_RESOLVED = {"infra", "cloud", "region", "zone", "accelerators"}


def place(
    queries: Sequence[PlacementQuery], pinned: PinnedPlacement | None, findings: Findings
) -> PinnedPlacement | None:
    """There is a question for each alternative. None, with errors in `findings`, when nothing can run the task."""
    standing, is_ordered = queries[0].current, queries[0].task.spec.resources.is_ordered
    is_allowed = pinned and (standing or not queries[0].objection(pinned.placement))
    if pinned and is_allowed and pinned.request == _request_digest(queries[0], pinned.placement.infra):
        # The nodes stay as they are, but the task may have gained a field that they cannot honour.
        checked = TARGETS[pinned.placement.infra].validate(queries[pinned.alternative])
        findings.errors += checked.errors
        findings.warnings += checked.warnings
        return pinned
    field = gather(queries, is_ordered=is_ordered)
    if field.has_objections and not field.ranked:  # the plan then shows the best fit, with the rule that it breaks
        field = gather(_without_policy(queries), is_ordered=is_ordered)
    if (near := queries[0].near) and field.ranked:
        wanted = field.ranked[0].alternative if is_ordered else None
        field.ranked.sort(key=lambda one: not (wanted in (None, one.alternative) and near.is_near(one.offer.placement)))
    # A new port or label must not move nodes to wherever is cheapest today.
    field.ranked.sort(
        key=lambda one: not (standing and one.target.capacity and standing.is_same_machine(one.offer.placement))
    )
    while field.ranked:
        best = field.ranked.pop(0)
        try:
            pin = _settled(best, pinned if standing else None, queries[0])
        except UnavailableError as error:
            field.reject(best.query, best.target, [best.query.says(str(error), "infra")])
        except SkyiacError as error:
            advice = "" if best.is_named or not best.offer.refused_login else " To run elsewhere, add --infra."
            findings.errors.append(best.query.says(f"{error}{advice}", "infra"))
            return None
        else:
            findings.warnings += best.warnings
            if caveat := best.offer.caveat:
                findings.warnings.append(best.query.says(f"{pin.placement.instance_type} {caveat}", "accelerators"))
            return _with_the_rest(pin, best, field, queries[0])
    findings.errors += list(dict.fromkeys(field.rejections))[:12]
    return None


def _without_policy(queries: Sequence[PlacementQuery]) -> list[PlacementQuery]:
    return [replace(query, objection=lambda _: None) for query in queries]


def place_as_reviewed(
    queries: Sequence[PlacementQuery], reviewed: PinnedPlacement, findings: Findings
) -> PinnedPlacement | None:
    """With the machines, prices and look-ups of a saved plan. Its names may have been provisional."""
    owner, capacity = queries[0].owner, TARGETS[reviewed.placement.infra].capacity

    def owned(pin: PinnedPlacement) -> PinnedPlacement:
        return pin.model_copy(update={"instance_request": pin.instance_request | {"owner": owner}})

    if capacity and reviewed.instance_request["owner"] != owner:
        if any(mount.mode == "ARTIFACTS" or (mount.data and mount.data.goes_with) for mount in reviewed.mounts):
            return place(queries, None, findings)  # these were named after the owner too
        reviewed = owned(reviewed).model_copy(update={"fallbacks": tuple(map(owned, reviewed.fallbacks))})
        reviewed = capacity.resolve(reviewed, reviewed.found, offline=False)
    return place(queries, reviewed, findings)


def is_unasked(task: LoadedTask, pin: PinnedPlacement) -> bool:
    """Whether the task would run on this machine though nobody named it."""
    named = task.spec.resources.requests[pin.alternative].location.cloud
    infra = pin.placement.infra
    return TARGETS[infra].runs_on_this_machine and not named and task.config.allowed_clouds != (infra,)


def _settled(one: Candidate, standing: PinnedPlacement | None, first: PlacementQuery) -> PinnedPlacement:
    offer, offline = one.offer, one.query.offline
    if why := offer.refused_login or (offer.missing_login if one.is_named and not offline else None):
        raise SkyiacError(why)
    resources = tuple(one.target.compile(one.query, offer))
    pin = _pin(one, _request_digest(first, one.target.name)).model_copy(update={"resources": resources})
    if capacity := one.target.capacity:
        return capacity.resolve(pin, standing.found if standing else {}, offline=offline or bool(offer.missing_login))
    return pin


def _pin(one: Candidate, request: str) -> PinnedPlacement:
    offer = one.offer
    return PinnedPlacement(
        request=request,
        alternative=one.alternative,
        placement=offer.placement,
        resources=(),
        timeouts=offer.timeouts,
        is_queued=offer.is_queued,
        notes=offer.notes,
        open_ports=offer.open_ports,
        instance_request=offer.instance_request,
        prices=offer.prices,
        missing_login=offer.missing_login,
        mounts=offer.mounts,
        private_ports=offer.private_ports,
        most_minutes=offer.most_minutes,
    )


def _with_the_rest(pin: PinnedPlacement, best: Candidate, field: Field, first: PlacementQuery) -> PinnedPlacement:
    if not best.target.capacity:
        return pin
    others, left_out = fallbacks_for(best, field.ranked)
    requests = {name: _request_digest(first, name) for name in {one.target.name for one in others}}
    fallbacks = tuple(_pin(one, requests[one.target.name]) for one in others)
    passed_over = tuple(dict.fromkeys([*left_out, *field.passed_over]))
    return pin.model_copy(update={"fallbacks": fallbacks, "passed_over": passed_over})


def _request_digest(first: PlacementQuery, infra: str) -> str:
    """Only values that differ from their default count, so that a new field changes no digest."""
    task = first.task
    requests = [
        [
            request.location.cloud,
            request.location.region,
            request.location.zone,
            request.accelerator_key,
            request.fields.model_dump(
                mode="json", exclude=_NOT_INFRASTRUCTURE | _ALREADY_RESOLVED, exclude_defaults=True
            ),
        ]
        for request in task.spec.resources.requests
    ]
    config = task.config.model_dump(mode="json", include={infra, "allowed_clouds"}, exclude_defaults=True)
    more = filter(None, (TARGETS[infra].also_depends_on(first), storage_inputs(first)))
    return digest([task.spec.num_nodes, task.spec.resources.is_ordered, requests, config, *more])
