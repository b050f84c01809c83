"""Keeps container images as files in the shared folder, since a compute node may not reach a registry."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Sequence

from skyiac.agent.protocol.wire import AgentError
from skyiac.targets.hosts.on_node.folder import remove_if_empty, remove_tree
from skyiac.targets.slurm.on_node import scheduler

_FOLDER = ".images"


def is_a_path(image: str) -> bool:
    return image.startswith(("/", "~/"))


def is_there(image: str) -> bool:
    return os.path.exists(os.path.expanduser(image))


def find(program: str) -> str | None:
    return shutil.which(program, path=scheduler.environment()["PATH"])


def for_enroot(image: str) -> str:
    """Converts an image reference to Enroot's form, which has a # after the registry."""
    first, slash, rest = image.partition("/")
    is_a_registry = slash and (first == "localhost" or "." in first or ":" in first)
    return image if not is_a_registry else rest if first == "docker.io" else f"{first}#{rest}"


def _file(stack: Path, image: str) -> Path:
    return stack / _FOLDER / hashlib.sha256(image.encode()).hexdigest()[:16]


def pull(stack: Path, image: str, runtime: str, login: Sequence[str]) -> None:
    """Pulls an image once for each stack. `login` is a user and a password, or is empty."""
    file = _file(stack, image)
    if is_a_path(image) or file.exists():
        return None
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Layers go into a temporary folder, not into the user's cache, where `destroy` would leave them behind.
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        variables, made = scheduler.environment(), os.path.join(scratch, "image")
        if runtime == "enroot":
            command = ["enroot", "import", "--output", made, f"docker://{for_enroot(image)}"]
            variables["ENROOT_CACHE_PATH"] = scratch
        else:
            command = [runtime, "--quiet", "pull", "--disable-cache", made, f"docker://{image}"]
            variables.update(zip((f"{runtime.upper()}_DOCKER_{part}" for part in ("USERNAME", "PASSWORD")), login))
        done = subprocess.run(command, input="", capture_output=True, text=True, env=variables, check=False)
        if not done.returncode:
            return os.replace(made, file)
    remove_if_empty(file.parent, up_to=stack.parent.parent)
    last = done.stderr.strip().rpartition("\n")[2].rstrip(".")
    raise AgentError(f"{image} could not be pulled: {last}. Check its name, or give the path of an image file.")


def provide(stack: Path, image: str, link: Path) -> None:
    link.symlink_to(os.path.expanduser(image) if is_a_path(image) else _file(stack, image))


def collect_garbage(stack: Path, keep: Sequence[str]) -> None:
    for path in set((stack / _FOLDER).glob("*")) - {_file(stack, image) for image in keep}:
        if path.is_dir():  # An interrupted pull left this folder.
            remove_tree(path)
        else:
            path.unlink()
    remove_if_empty(stack / _FOLDER, up_to=stack.parent.parent)
