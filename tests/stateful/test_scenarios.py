"""Plays a user through the real command on `local`, and checks each step against a model of what must be true.

A run is made of independent scenarios of 40 steps, each on a new machine and with the next seed.

    STATEFUL_SEED     The seed of the first scenario. Start from a later one to resume a run, or to replay a failure.
    STATEFUL_STEPS    The steps of all scenarios together.
    STATEFUL_SKYIAC   The executable, to try another release.
"""

import os
from random import Random

import pytest

from tests.stateful import actions, checks
from tests.stateful.actions import ACTIONS
from tests.stateful.user import User
from tests.support import SKYIAC

SCENARIO_LENGTH = 40
USUAL_SEED = 1
"""This seed's scenario has every kind of step."""

SEED = int(os.environ.get("STATEFUL_SEED", USUAL_SEED))
STEPS = int(os.environ.get("STATEFUL_STEPS", SCENARIO_LENGTH))
SCENARIOS = {SEED + n: min(SCENARIO_LENGTH, STEPS - done) for n, done in enumerate(range(0, STEPS, SCENARIO_LENGTH))}


def choose(user, played):
    """A scenario starts with `up`. A kind of step that it has not had grows likelier, and comes first near the end."""
    possible = [
        action
        for action in ACTIONS
        if action.is_possible(user.model) and (user.model.jobs or action.play is actions.up)
    ]
    missing = [action for action in possible if action not in played]
    if not any(action.play is actions.start for action in (*played, *possible)):
        missing += [
            action for action in possible if action.play is (actions.stop if user.model.node_is("up") else actions.up)
        ]
    if missing and len(played) >= SCENARIO_LENGTH - 6:
        return user.random.choice(missing)
    weights = [action.weight + (0 if action in played else len(played) / 3) for action in possible]
    return user.random.choices(possible, weights)[0]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", SCENARIOS)
def test_no_step_of_a_scenario_breaks_a_rule(machine, seed):
    machine.skyiac = [os.environ.get("STATEFUL_SKYIAC", SKYIAC)]
    user, played = User(machine, Random(seed)), []
    user.transcript.append(f"STATEFUL_SEED={seed} replays this scenario, which starts with {user.model.settings}")
    try:
        for number in range(1, SCENARIOS[seed] + 1):
            played.append(choose(user, played))
            user.transcript.append(f"{number}. {played[-1].name}")
            user.commands.clear()
            played[-1].play(user)
            checks.after_step(user)
        actions.clean_up(user)
    finally:
        print(*user.transcript, sep="\n")  # pytest shows it with a failure
    if (seed, len(played)) == (USUAL_SEED, SCENARIO_LENGTH):
        assert [action.name for action in ACTIONS if action not in played] == []
