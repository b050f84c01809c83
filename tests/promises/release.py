"""Installs the real code of the last release on a test's machine, and later upgrades it in place."""

import os
import subprocess
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

from skyiac.engine.install import find_cli
from tests.support import CACHE, ROOT

COMMIT = "5545e960356cc5333def7e5a884f618920b9fddf"
# Read now, since the `machine` fixture takes CI out of the environment.
_IN_CI = "CI" in os.environ


def source():
    """Returns a folder that holds the release's package. It is taken from git once, and kept in the tests' cache."""
    folder = CACHE / "releases" / COMMIT
    if folder.exists():
        return folder
    if not (ROOT / ".git").exists():
        pytest.skip("this checkout has no git history to take the release from")
    archive = subprocess.run(["git", "archive", COMMIT, "skyiac"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        reason = f"git has no commit {COMMIT}, so run `git fetch --unshallow`: {archive.stderr.decode()}"
        (pytest.fail if _IN_CI else pytest.skip)(reason)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (unpacked := Path(scratch, "source")).mkdir()
        subprocess.run(["tar", "-x", "-C", unpacked], input=archive.stdout, check=True)
        try:
            unpacked.rename(folder)
        except OSError:
            assert folder.exists()  # another worker was first
    return folder


class Installation:
    """A virtual environment with the release and this environment's libraries, which the machine's commands now use.

    The release cannot import today's code, and so it starts its own Pulumi plugin and sends its own agent.
    """

    def __init__(self, machine):
        self._machine, self._todays_command = machine, machine.skyiac
        folder = machine.scratch / "installation"
        venv.create(folder, symlinks=True)
        self._python = str(folder / "bin/python")
        [self._packages] = folder.glob("lib/python*/site-packages")
        self._point_at(source())
        machine.skyiac = [self._python, "-P", "-m", "skyiac"]
        # Pulumi prefers a plugin on the PATH, where an activated environment has today's.
        folders = machine.env["PATH"].split(os.pathsep)
        machine.env["PATH"] = os.pathsep.join(f for f in folders if not Path(f, "pulumi-resource-skyiac").exists())
        machine.env.pop("PYTHONPATH", None)
        machine.env["SKYIAC_CACHE"] = str(_own_cache(machine))

    def python(self, *arguments):
        return self._machine.start_program([self._python, "-P", *map(str, arguments)]).finish()

    def upgrade(self):
        """As after `pip install --upgrade`, the interpreter that the release's nodes name has only today's modules."""
        self._point_at(ROOT)
        self._machine.skyiac = self._todays_command

    def _point_at(self, package_parent):
        # Python ignores the .pth files in a folder that is added in this way, so the editable skyiac stays out.
        (self._packages / "skyiac.pth").write_text(f"{package_parent}\n{sysconfig.get_path('purelib')}\n")


def _own_cache(machine):
    """The release rewrites the plugin's launcher in the cache, so it shares only downloads with the other tests."""
    find_cli(print)
    (cache := machine.scratch / "cache").mkdir()
    for name in ("pulumi", "conda-forge"):
        if (CACHE / name).exists():
            (cache / name).symlink_to(CACHE / name)
    return cache
