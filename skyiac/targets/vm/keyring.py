"""A stack's SSH key and its nodes' host keys, as the files that OpenSSH needs on this machine."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from skyiac import folders
from skyiac.agent.node.paths import read_json, write_json


def folder_of(owner: str) -> Path:
    return folders.home() / "ssh" / owner


def ensure(owner: str, public_key: str, reveal: Callable[[], str]) -> None:
    """The state has the key, so that anyone who may read that can connect."""
    folder = folder_of(owner)
    if read_json(str(folder / "public-key.json")) != public_key or not (folder / "key").exists():
        private_key = reveal()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Whole or not at all: with a part of one, ssh would be tried until its time is up.
        with tempfile.TemporaryDirectory(dir=folder) as aside:
            (key := Path(aside, "key")).touch(mode=0o600)
            key.write_text(private_key)
            key.replace(folder / "key")
        write_json(str(folder / "public-key.json"), public_key)


def forget(owner: str) -> None:
    if folder_of(owner).exists():
        from skyiac.targets.vm.ssh import hang_up

        hang_up(owner)
        shutil.rmtree(folder_of(owner), ignore_errors=True)
