"""Plays a user through the real command on `local`, and holds each step to a model of what must be true.

A run is made of independent stories of 40 steps, each on a new machine and with the next seed.

    STATEFUL_SEED     The seed of the first story. Start from a later one to resume a run, or to replay a failure.
    STATEFUL_STEPS    The steps of all stories together.
    STATEFUL_SKYIAC   The executable, to try another release.
"""

import os
from random import Random

import pytest

from tests.stateful import actions, checks
from tests.stateful.actions import ACTIONS
from tests.stateful.user import User
from tests.support import SKYIAC

STORY_LENGTH = 40
USUAL_SEED = 1
"""Its story has every kind of step."""

SEED = int(os.environ.get("STATEFUL_SEED", USUAL_SEED))
STEPS = int(os.environ.get("STATEFUL_STEPS", STORY_LENGTH))
STORIES = {SEED + n: min(STORY_LENGTH, STEPS - done) for n, done in enumerate(range(0, STEPS, STORY_LENGTH))}


def choose(user, played):
    """A story starts with `up`. A kind of step that it has not had grows likelier, and comes first near the end."""
    possible = [one for one in ACTIONS if one.is_possible(user.model) and (user.model.jobs or one.play is actions.up)]
    missing = [one for one in possible if one not in played]
    if not any(one.play is actions.start for one in (*played, *possible)):
        missing += [one for one in possible if one.play is (actions.stop if user.model.node_is("up") else actions.up)]
    if missing and len(played) >= STORY_LENGTH - 6:
        return user.random.choice(missing)
    weights = [one.weight + (0 if one in played else len(played) / 3) for one in possible]
    return user.random.choices(possible, weights)[0]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("seed", STORIES)
def test_no_step_of_a_story_breaks_a_rule(machine, seed):
    machine.skyiac = [os.environ.get("STATEFUL_SKYIAC", SKYIAC)]
    user, played = User(machine, Random(seed)), []
    user.diary.append(f"STATEFUL_SEED={seed} replays this story, which starts with {user.model.settings}")
    try:
        for number in range(1, STORIES[seed] + 1):
            played.append(choose(user, played))
            user.diary.append(f"{number}. {played[-1].name}")
            user.commands.clear()
            played[-1].play(user)
            checks.after_step(user)
        actions.clean_up(user)
    finally:
        print(*user.diary, sep="\n")  # pytest shows it with a failure
    if (seed, len(played)) == (USUAL_SEED, STORY_LENGTH):
        assert [one.name for one in ACTIONS if one not in played] == []
