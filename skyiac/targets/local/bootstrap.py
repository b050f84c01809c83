"""Fills a node's folder with what scripts expect of a machine: python, pip, uv, conda and sudo."""

import importlib.util
import os
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from shlex import join, quote
from typing import Any

from skyiac import folders
from skyiac.agent.node.paths import write_json
from skyiac.errors import SkyiacError
from skyiac.targets.hosts.on_node import shims
from skyiac.targets.hosts.on_node.probes import own_python
from skyiac.targets.local.folder import NodeFolder

_PROFILE = """\
export PATH={bin}:"$HOME/sky-user-env/bin:$HOME/.local/bin:$PATH"
export CUDA_DEVICE_ORDER=PCI_BUS_ID  # as nvidia-smi counts them
if [ -n "${{SKYIAC_CONDA-}}" ] && [ ! -e ~/miniconda3/.skyiac-base ]; then
  {fetch} conda && touch ~/miniconda3/.skyiac-base || exit
fi
if [ -e ~/miniconda3/.skyiac-installed ]; then
  . ~/miniconda3/etc/profile.d/conda.sh
  # A task that calls conda gets conda's python and pip throughout, so that all of its installs meet.
  if [ -e ~/miniconda3/.skyiac-base ]; then conda activate base; fi
else
  conda() {{ {fetch} conda && . ~/miniconda3/etc/profile.d/conda.sh && conda "$@"; }}
fi
"""

_CONDA = """\
#!/bin/sh
[ -x ~/miniconda3/bin/conda ] || {fetch} conda || exit
exec ~/miniconda3/bin/conda "$@"
"""


def uv_prefix() -> Path:
    return folders.cache() / "uv"


def create(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Creates a node and returns its outputs. Adopts a node that a crashed apply created but did not record."""
    node = NodeFolder(Path(inputs["folder"]))
    found = node.record()
    if found is None or found["python"] != inputs["python"]:
        if found and node.agent.job_ids():
            raise SkyiacError(
                f"{node.path} holds a node that has run jobs and that the state does not know, as after a restore from "
                "a backup. Copy what you need from its home folder, and run `skyiac destroy`, which deletes it."
            )
        node.delete()
        node.make()
        _make_python_environment(node, inputs["python"])
        found = {"nodeId": os.urandom(6).hex()}
    return update(inputs, found["nodeId"])


def update(inputs: Mapping[str, Any], node_id: str) -> dict[str, Any]:
    node = NodeFolder(Path(inputs["folder"]))
    fetch = join(["env", f"SKYIAC_CACHE={folders.cache()}", sys.executable, "-I", "-m", f"{__package__}.fetch"])
    node.profile.write_bytes(os.fsencode(_PROFILE.format(bin=quote(str(node.bin)), fetch=fetch)))
    shims.write_program(node.bin / "conda", _CONDA.format(fetch=fetch))
    uv = quote(str(uv_prefix()))
    shims.install_uv_shims(node, f"{uv}/bin", f"[ -e {uv}/.skyiac-installed ] || {fetch} uv")
    shims.guard_sudo(node, None if inputs["allowSudo"] else ("your own machine", "local"))
    record = {**inputs, "nodeId": node_id, "host": socket.gethostname()}
    write_json(str(node.record_file), record)
    return record


def _make_python_environment(node: NodeFolder, python: str) -> None:
    environment = node.home / "sky-user-env"
    # The node uses skyiac's own pip, and no other package of skyiac's environment.
    pip = importlib.util.find_spec("pip") if python == own_python() else None
    try:
        subprocess.run(
            [python, "-I", "-m", "venv", *(["--without-pip"] if pip else []), environment],
            check=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.stdout.strip()
        raise SkyiacError(
            f"{python} could not make a virtual environment: {cause}\n"
            "Name another in config.local.python, or add --upgrade to use the one that skyiac runs on."
        ) from error
    if pip and pip.origin:
        lent = node.path / "lent"
        lent.mkdir()
        (lent / "pip").symlink_to(Path(pip.origin).parent)
        # Python reads a .pth file in the locale's encoding, and the node's own path need not be ASCII.
        shims.link_pip(environment, os.path.relpath(lent, environment / "lib" / "python" / "site-packages"))
