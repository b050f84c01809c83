import json
import sys
from contextlib import suppress

import psutil
import pytest

from skyiac.testing.machine import kill
from tests.plugins.user import PluginUser


class ToyUser(PluginUser):
    infra, node_type = "toy", "skyiac:toy:Node"

    def __init__(self, root):
        super().__init__(root, "toy_target")
        self.nodes = root / "toy nodes"
        (self.home / ".sky").mkdir()
        settings = {"toy": {"root": str(self.nodes), "python": sys.executable}}
        (self.home / ".sky/config.yaml").write_text(json.dumps(settings))

    def lose_node(self, rank, task="t"):
        [folder] = self.nodes.glob(f"*.{task}-{rank}")
        doomed = self.processes(node=f"/{folder.name}/")
        for process in doomed:
            with suppress(psutil.Error):
                process.suspend()
        folder.rename(self.scratch / folder.name)
        kill([*doomed, *self.processes(node=f"/{folder.name}/")])

    def leftovers(self):
        return [*self.nodes.glob("*"), *self.data.glob("nodes/*")]


@pytest.fixture
def machine(tmp_path):
    machine = ToyUser(tmp_path)
    yield machine
    machine.shut_down()
