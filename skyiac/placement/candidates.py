"""Puts each of a task's alternatives to the targets that count for it, and ranks the answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from skyiac.errors import Diagnostic
from skyiac.plugins import PluginError, all_plugins, descriptors, how_to_install, is_installed
from skyiac.storage.stores import cloud_of
from skyiac.targets.api.placement import Offer, PlacementQuery
from skyiac.targets.api.target import Target
from skyiac.targets.registry import TARGETS


@dataclass(frozen=True)
class Candidate:
    alternative: int
    query: PlacementQuery
    target: Target
    offer: Offer
    warnings: list[Diagnostic]

    @property
    def price(self) -> float:
        hourly = self.offer.placement.hourly_usd
        return math.inf if hourly is None else hourly * self.offer.placement.hosts

    @property
    def is_a_stranger(self) -> bool:
        """To one of the task's buckets, which another cloud's nodes could log in to."""
        return any(one.remote and one.remote.login == "none" and cloud_of(one.remote) for one in self.offer.mounts)

    @property
    def is_named(self) -> bool:
        return self.query.request.location.cloud is not None


@dataclass
class Field:
    """All that was considered."""

    ranked: list[Candidate] = field(default_factory=list)
    rejections: list[Diagnostic] = field(default_factory=list)
    """As errors, for when nothing is left."""
    passed_over: list[str] = field(default_factory=list)
    """The same in short, for when something is."""
    has_objections: bool = False
    """A policy has ruled something out."""

    def reject(self, query: PlacementQuery, target: Target, errors: Sequence[Diagnostic]) -> None:
        self.passed_over.append(f"{target.name}: {errors[0].message.partition('. ')[0].rstrip('.')}")
        nearby = [name for name, descriptor in descriptors().items() if descriptor.runs_on_this_machine]
        has_advice = nearby and not (target.runs_on_this_machine or target.capacity)
        here = f" To run on this machine, add --infra {nearby[0]}." if has_advice else ""
        self.rejections += [
            error
            if query.request.location.cloud
            else replace(error, message=f"rules out {target.name}: {error.message}{here}")
            for error in errors
        ]


def gather(queries: Sequence[PlacementQuery], *, is_ordered: bool) -> Field:
    found = Field()
    for alternative, query in enumerate(queries):
        _ask_all(alternative, query, found)
    # Offline, credentials count for nothing, unless with none at all a live plan would choose this machine.
    has_a_cloud = any(one.target.capacity and not one.offer.missing_login for one in found.ranked)
    fits_here = any(one.target.runs_on_this_machine for one in found.ranked)
    needs_login = not queries[0].offline or (fits_here and not has_a_cloud)

    def rank(one: Candidate) -> tuple[object, ...]:
        is_out_of_reach = needs_login and one.offer.missing_login is not None
        kind = 2 if one.target.runs_on_this_machine else 1 if one.target.capacity else 0
        return (
            is_out_of_reach,
            one.alternative * is_ordered,
            kind,
            one.is_a_stranger,
            not one.offer.is_reserved,
            one.price,
        )

    found.ranked.sort(key=rank)
    return found


def _ask_all(alternative: int, query: PlacementQuery, found: Field) -> None:
    named, allowed = query.request.location.cloud, query.task.config.allowed_clouds
    written_as = "infra" if query.request.fields.infra else "cloud"
    if named and not is_installed(named):
        message = how_to_install(named)
        if descriptors():
            message = (
                f"this release has no target for {named}. To run the task elsewhere, add --infra with one of "
                f"{', '.join(descriptors())}, or --infra none for the cheapest."
            )
        found.rejections.append(query.says(message, written_as))
        found.passed_over.append(f"{named}: this release has no target for it")
        return
    try:
        targets = [TARGETS[named]] if named else _unnamed_choices(query)
    except PluginError as error:
        found.rejections.append(query.says(str(error), written_as))
        found.passed_over.append(f"{named}: its plugin cannot be used")
        return
    for plugin in all_plugins():
        if not named and plugin.error and plugin.name in (allowed or ()) and plugin.name not in descriptors():
            found.rejections.append(query.task.source.says(plugin.error, "config", "allowed_clouds"))
            found.passed_over.append(f"{plugin.name}: its plugin cannot be used")
    if not targets:
        message = f"allows none of this release's targets ({', '.join(descriptors())}). Name one with --infra."
        found.rejections.append(query.task.source.says(message, "config", "allowed_clouds"))
    own: list[Candidate] = []
    for target in sorted(targets, key=lambda one: one.capacity is not None):
        # A cluster that the user has comes before any machine to rent. So does this one, where nothing is set up.
        has_nodes = query.current is not None and query.current.infra == target.name
        if target.capacity and not has_nodes and any(not (one.target.runs_on_this_machine and allowed) for one in own):
            continue
        answers = _ask(alternative, query, target, found)
        own += [] if target.capacity else answers
        found.ranked += answers


def _unnamed_choices(query: PlacementQuery) -> list[Target]:
    """This machine counts only when it is allowed by name, or when nothing else is set up."""
    if (allowed := query.task.config.allowed_clouds) is not None:
        return [TARGETS[name] for name in descriptors() if name in allowed and name in TARGETS]
    configured = [target for target in TARGETS.values() if target.is_configured(query)]
    set_up = [target for target in configured if not target.runs_on_this_machine] or configured
    return [target for target in TARGETS.values() if target in set_up or target.capacity]


def _ask(alternative: int, query: PlacementQuery, target: Target, found: Field) -> list[Candidate]:
    findings, limit = target.validate(query), query.request.fields.max_hourly_cost
    offers = target.offers(query, findings)
    if findings.errors:
        found.reject(query, target, findings.errors)
        return []
    objections = [query.objection(offer.placement) for offer in offers]
    found.passed_over += [why for why in dict.fromkeys(objections) if why]
    found.has_objections |= any(objections)
    if not (offers := [offer for offer, why in zip(offers, objections, strict=True) if not why]):
        return []
    prices = [_machine_price(offer) for offer in offers]
    affordable = [offer for offer, price in zip(offers, prices, strict=True) if limit is None or price <= limit]
    if not affordable:
        least = "has an unknown price" if min(prices) == math.inf else f"costs ${min(prices):,.2f} an hour"
        message = f"the cheapest fit on {target.name} {least}. Raise it, or ask for less."
        found.reject(query, target, [query.says(message, "max_hourly_cost")])
    return [Candidate(alternative, query, target, offer, findings.warnings) for offer in affordable]


def _machine_price(offer: Offer) -> float:
    price = offer.placement.node_hourly_usd
    return math.inf if price is None else price * offer.placement.hosts
