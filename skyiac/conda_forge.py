"""Installs programs from conda-forge, with no conda on the machine."""

import fcntl
import logging
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from skyiac import folders
from skyiac.errors import SkyiacError

_log = logging.getLogger(__name__)

_PROGRESS = "progress: "


def ensure(prefix: Path, specs: Sequence[str], announce: Callable[[str], object], *, only: str = "") -> None:
    """Installs the packages into `prefix`, unless an earlier call has.

    With `only`, packages whose name does not start with it are skipped, even if they are dependencies.
    """
    complete = prefix / ".skyiac-installed"
    if complete.exists():
        return
    _log.debug("Installing %s into %s", ", ".join(specs), prefix)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with prefix.with_name(f".{prefix.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if complete.exists():
            return
        # An interrupted install may have left files here.
        shutil.rmtree(prefix, ignore_errors=True)
        # The installer is a separate process, because rattler's threads can crash an interpreter that is shutting down.
        python = [sys.executable, "-I" if sys.flags.isolated else "-P"]
        with subprocess.Popen(
            [*python, "-m", __name__, prefix, only, *specs],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            pass_fds=[lock.fileno()],
        ) as installer:
            error_text = []
            for line in map(str.strip, installer.stdout or ()):
                if line.startswith(_PROGRESS):
                    announce(line.removeprefix(_PROGRESS))
                else:
                    error_text.append(line)
        if installer.returncode:
            shutil.rmtree(prefix, ignore_errors=True)
            raise SkyiacError(f"Could not fetch {_name(specs[0])} from conda-forge: {' '.join(error_text)}")
        complete.touch()


def _name(spec: str) -> str:
    return re.split("[<=>]", spec)[0]


async def _install(prefix: str, only: str, *specs: str) -> None:
    import rattler

    cache, name = folders.cache() / "conda-forge", _name(specs[0])
    print(f"{_PROGRESS}Looking up {name} on conda-forge (first use only)", flush=True)
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    records = [record for record in records if record.name.normalized.startswith(only)]
    print(f"{_PROGRESS}Installing {name} ({sum(record.size or 0 for record in records) / 1e6:.0f} MB)", flush=True)
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    import asyncio

    try:
        asyncio.run(_install(*sys.argv[1:]))
    # The errors of rattler share no base class.
    except Exception as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
