import os
from pathlib import Path

import pytest

from skyiac.testing import Conformance
from tests.lab.marks import life_cycle_always


@life_cycle_always
class TestKubernetes(Conformance):
    pass


class TestKubernetesWithKueueOnTheNewestEngine(Conformance):
    @pytest.fixture(autouse=True)
    def queued(self, machine):
        engine = Path(os.environ["LAB_DIR"], "engine")
        assert (engine / "pulumi").exists()
        machine.env["PATH"] = f"{engine}{os.pathsep}{machine.env['PATH']}"
        machine.make_queue(gpus=0)
        machine.write(".sky.yaml", "kubernetes: {kueue: {local_queue_name: q}}")
