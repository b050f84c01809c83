import pytest

# CI always takes each target through one whole life cycle. The other conformance tests take turns.
life_cycle_always = pytest.mark.always(only="test_up_does_nothing_twice_follows_changes_and_destroy_leaves_nothing")
