import json
import shutil
import sys
import sysconfig
import tomllib
import venv
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from skyiac.testing import Machine
from skyiac.testing.machine import kill
from tests.support import without_clouds

TOY = Path(__file__).with_name("toy_target")


class ToyUser(Machine):
    """Has a virtual environment of its own, which sees the packages of the one that runs the tests."""

    infra, node_type = "toy", "skyiac:toy:Node"

    def __init__(self, root):
        super().__init__(root)
        venv.create(root / "venv", symlinks=True)
        [self.packages] = (root / "venv").glob("lib/python*/site-packages")
        (self.packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})\n")
        self.python = str(root / "venv/bin/python")
        self.skyiac = [self.python, "-P", "-m", "skyiac"]
        self.env = without_clouds(self.env, root)
        self.nodes = root / "toy nodes"
        (self.home / ".sky").mkdir()
        settings = {"toy": {"root": str(self.nodes), "python": sys.executable}}
        (self.home / ".sky/config.yaml").write_text(json.dumps(settings))

        project = tomllib.loads((TOY / "pyproject.toml").read_text())["project"]
        shutil.copytree(TOY / "skyiac_toy", self.packages / "skyiac_toy")
        self.register(project["name"], project["entry-points"]["skyiac.targets"], project["dependencies"])

    def register(self, package, entry_points, dependencies=()):
        """Writes the metadata that pip would, without the package index that its build would need."""
        folder = self.packages / f"{package.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        requires = "".join(f"Requires-Dist: {dependency}\n" for dependency in dependencies)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n{requires}")
        lines = "".join(f"{name} = {reference}\n" for name, reference in entry_points.items())
        (folder / "entry_points.txt").write_text(f"[skyiac.targets]\n{lines}\n[other.group]\nx = y:z\n")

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
