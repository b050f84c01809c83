import pytest

from skyiac.testing import Conformance
from tests.lab.marks import life_cycle_always


@life_cycle_always
class TestPool(Conformance):
    @pytest.fixture
    def machine(self, pool):
        return pool


@life_cycle_always
class TestSlurmThroughSsh(Conformance):
    @pytest.fixture
    def machine(self, slurm):
        return slurm
