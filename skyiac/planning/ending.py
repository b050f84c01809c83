"""The plan that ends a whole stack."""

from collections.abc import Mapping, Sequence

from skyiac.graph import Resource, Step
from skyiac.planning.cost import hourly_now
from skyiac.planning.decide import Decision
from skyiac.planning.describe import change_for, leaving, lost_disks, other_source, shared_plans, stray_changes
from skyiac.planning.diff import by_name, steps_to
from skyiac.planning.model import Cost, Plan
from skyiac.planning.policy import unprotected
from skyiac.planning.situation import Situation
from skyiac.planning.storage import data_plans, data_risks, holdings, kept_for_others
from skyiac.spec.policy import Policies
from skyiac.state.approval import Intent


def propose_destroy(
    project: str,
    stack: str,
    source: str | None,
    situation: Situation,
    strays: Mapping[str, Sequence[Resource]],
    policies: Policies,
    *,
    offline: bool = False,
    delete_data: bool = False,
) -> Plan:
    """`source` is the file by which the stack was named, if it was."""
    kept = {} if delete_data else situation.lasting
    used = situation.used_by_others(situation.held.keys() - kept.keys())
    kept |= {name: situation.clusters[name].existing for name in used}
    stored, plans = holdings(kept), []
    for name in situation.task_clusters:
        cancels = tuple(job.id for job in situation.active(name))
        plans.append(leaving(name, Decision("none", "the stack is destroyed", Intent(cancels=cancels)), situation))
    steps = steps_to(situation.in_use | kept, situation)
    for name, cluster in situation.clusters.items():
        steps += [Step(operation="delete", task=name, resource=resource) for resource in cluster.seen.leftovers]
    changes = [change_for(step, situation, is_later=False) for step in by_name(steps) if step.operation == "delete"]
    changes += stray_changes(strays)
    at_stake = data_risks(stored, (), changes, situation)
    notices = [*other_source(stack, source, situation), *at_stake]
    notices += [kept_for_others(stored[name], users) for name, users in used.items()]
    return Plan(
        project=project,
        stack=stack,
        offline=offline,
        destroy=True,
        delete_data=delete_data,
        tasks=tuple(plans),
        changes=tuple(changes),
        shared=(*shared_plans((), situation), *data_plans(stored, set(), situation)),
        storage=tuple(stored.values()),
        cost=Cost(hourly_usd_before=hourly_now(situation), hourly_usd_after=0, hourly_usd_max=0),
        warnings=(*notices, *lost_disks(changes)),
        notices=tuple(notices),
        risks=(*at_stake, *lost_disks(changes)),
        violations=tuple(unprotected(policies, stack, plans, changes)),
    )
