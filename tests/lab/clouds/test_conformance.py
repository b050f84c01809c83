import os
from pathlib import Path

import pytest

from skyiac.testing import Conformance
from tests.lab.marks import life_cycle_always

pytestmark = pytest.mark.timeout(900)


@life_cycle_always
class TestClouds(Conformance):
    @pytest.fixture(autouse=True)
    def one_cloud_on_each_engine(self, machine):
        if machine.cloud == "gcp":
            engine = Path(os.environ["LAB_CLOUDS"]).with_name("engine")
            assert (engine / "pulumi").exists()
            machine.env["PATH"] = f"{engine}{os.pathsep}{machine.env['PATH']}"
