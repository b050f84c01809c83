"""Which other stacks of a state use a bucket or a volume. The plans are offline, and nothing is applied."""

import json

import pytest

from skyiac.planner.draft import draft_of
from skyiac.planner.inputs import read_inputs
from skyiac.planner.options import PlanOptions
from skyiac.planning.build import propose
from skyiac.spec.project import find_project
from skyiac.state.entries import Approved, Destroyed
from skyiac.state.neighbours import users_of
from skyiac.state.stack import StackState

BUCKET = {"file_mounts": {"/data": {"name": "weights"}}}
VOLUME = {"volumes": {"/data": {"name": "weights", "size": 10}}}


def proposal_for(machine, name, infra, fields):
    machine.write(f"{name}.yaml", json.dumps({"resources": {"infra": infra}, "run": "x", **fields}))
    inputs = read_inputs(f"{name}.yaml", PlanOptions(), offline=True)
    draft = draft_of(inputs)
    return inputs.stack, propose(draft, draft.snapshot, PlanOptions(), offline=True)


@pytest.mark.parametrize(
    ("owner", "other", "is_used"),
    [
        (("aws", BUCKET), ("aws", BUCKET), True),
        (("aws", BUCKET), ("aws", {"file_mounts": {"/in": {"source": "s3://weights/run-1"}}}), True),
        (("aws", BUCKET), ("aws", {"file_mounts": {"/in": "s3://weights/run-1"}}), True),
        (("gcp", BUCKET), ("gcp", {"artifacts": ["out"], "config": {"storage": {"bucket": "gs://weights"}}}), True),
        (("aws", VOLUME), ("aws", VOLUME), True),
        (("aws", BUCKET), ("aws", {"file_mounts": {"/in": {"source": "s3://weights-2"}}}), False),
        (("aws", BUCKET), ("gcp", BUCKET), False),
        (("local", BUCKET), ("local", VOLUME), False),
    ],
)
def test_a_stack_uses_data_by_name_or_by_url_until_it_is_destroyed(machine, owner, other, is_used):
    machine.write("Pulumi.yaml", "name: lab")
    [holding] = proposal_for(machine, "old", *owner)[1].plan.storage
    stack, proposal = proposal_for(machine, "new", *other)
    stack.store_approval(proposal.approval)
    stack.ledger.append(Approved(serial=1))
    old = StackState(find_project(), "old")
    assert users_of(old, holding) == ["stack new of the project lab"] * is_used
    assert users_of(stack, holding) == []

    stack.ledger.append(Destroyed())
    assert users_of(old, holding) == []
    stack.store.write(stack.key("ledger", "00000002.json"), b"")
    assert len(users_of(old, holding)) == is_used
