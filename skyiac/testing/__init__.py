"""The conformance suite that every target must pass, for pytest. Install `skyiac[testing]` to use it.

docs/targets.md shows how a plugin's tests subclass `Conformance` and `Machine`.
"""

import pytest

# pytest explains a failed assertion only in the modules that it is told of before they are imported.
pytest.register_assert_rewrite("skyiac.testing.conformance", "skyiac.testing.machine")

from skyiac.testing.conformance import Conformance  # noqa: E402
from skyiac.testing.machine import Machine, eventually, until  # noqa: E402

__all__ = ["Conformance", "Machine", "eventually", "until"]
