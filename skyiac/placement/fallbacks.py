"""Which of the other candidates a reviewer is asked to approve, in case the first has no machine left."""

import math
from collections import Counter
from collections.abc import Sequence

from skyiac.placement.candidates import Candidate

MOST = 30
_LEAST_OF_EACH_KIND = 3


def fallbacks_for(chosen: Candidate, others: Sequence[Candidate]) -> tuple[list[Candidate], list[str]]:
    """In order, and why the rest are out."""
    usable: dict[object, Candidate] = {}
    reasons: dict[tuple[str, str], Candidate] = {}
    for other in (one for one in others if chosen.target.capacity and one.target.capacity):
        place = other.offer.placement
        if why := _why_not(chosen, other):
            reasons.setdefault((place.infra, why), other)
        elif not place.is_same_machine(chosen.offer.placement):
            usable.setdefault((place.where, place.instance_type, str(place.accelerators), place.spot), other)
    # Or one cloud's many zones would crowd out every other cloud and GPU.
    seen: Counter[tuple[int, str]] = Counter()
    depths = []
    for one in usable.values():
        seen[one.alternative, one.target.name] += 1
        depths.append(seen[one.alternative, one.target.name])
    kept = sorted(sorted(range(len(depths)), key=lambda n: depths[n] > _LEAST_OF_EACH_KIND)[:MOST])
    ranked = list(usable.values())
    return [ranked[n] for n in kept], [f"{_described(one)}: {why}" for (_, why), one in reasons.items()]


def _why_not(chosen: Candidate, other: Candidate) -> str | None:
    offer = other.offer
    if offer.refused_login:
        return offer.refused_login.partition(". ")[0].rstrip(".")
    if offer.missing_login and not (chosen.offer.missing_login or chosen.query.offline):
        return "there are no credentials for it"
    if other.price == math.inf > chosen.price:
        return "its price is unknown"
    if offer.caveat and offer.caveat != chosen.offer.caveat:
        return f"it {offer.caveat.partition('. ')[0]}"
    if offer.placement.hosts != chosen.offer.placement.hosts:
        return "it has another number of nodes"
    if other.query.request.fields.ports != chosen.query.request.fields.ports:
        return "it has other ports"
    if offer.mounts != chosen.offer.mounts and _storage_of(other) != _storage_of(chosen):
        return "the task's storage is not there"
    if any(one.is_disk for one in offer.mounts) and offer.placement.zone != chosen.offer.placement.zone:
        return "the task's volume is in another zone"
    return None


def _described(one: Candidate) -> str:
    place = one.offer.placement
    price = f" at ${one.price:,.2f} an hour" if one.price < math.inf else ""
    return f"{place.infra} {place.instance_type}{price}"


def _storage_of(one: Candidate) -> list[object]:
    """Secrets open a bucket from anywhere, as well as an identity does."""
    return [
        (mount.destination, mount.data, mount.read_only, mount.remote and mount.remote.login == "none")
        for mount in one.offer.mounts
    ]
