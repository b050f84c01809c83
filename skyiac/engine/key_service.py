"""Encrypts one short value with a key service such as a cloud's KMS.

The Pulumi CLI already has a client for each service, so the value is stored as secret config of a temporary stack.
"""

import json
import logging
import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from skyiac.engine.install import find_cli
from skyiac.engine.settings import engine_environment
from skyiac.errors import SkyiacError
from skyiac.events import timed
from skyiac.scratch import scratch_folder
from skyiac.state.backend import Backend

_log = logging.getLogger(__name__)

_NAME = "key"


def encrypt_with(key_url: str, value: str) -> str:
    """Returns a Pulumi stack's settings file, which holds all that `decrypt_with` needs."""
    with _empty_stack(key_url) as (pulumi, settings):
        pulumi(["config", "set", "--secret", _NAME], value)
        return settings.read_text()


def decrypt_with(key_url: str, encrypted: str) -> str:
    with _empty_stack(key_url) as (pulumi, settings):
        settings.write_text(encrypted)
        return pulumi(["config", "get", _NAME], "").removesuffix("\n")


@contextmanager
def _empty_stack(key_url: str) -> Iterator[tuple[Callable[[list[str], str], str], Path]]:
    """Yields a function that runs `pulumi` on a new stack, and the stack's settings file.

    The stack is in a temporary state, so that the user's state is not written.
    """
    cli = find_cli(lambda _: None).path
    with scratch_folder() as folder:
        (folder / "state").mkdir()
        (folder / "Pulumi.yaml").write_text(json.dumps({"name": _NAME, "runtime": "python"}))
        environment = os.environ | engine_environment(Backend(folder / "state"))

        def pulumi(arguments: list[str], stdin: str) -> str:
            argv = [cli, *arguments, "--stack", _NAME, "--non-interactive"]
            with timed(_log, "`pulumi %s %s` with the key service", *arguments[:2]):
                done = subprocess.run(
                    argv, cwd=folder, env=environment, input=stdin, capture_output=True, text=True, check=False
                )
            if done.returncode:
                raise SkyiacError(
                    f"Cannot use the key {key_url} for the uploads in the state. Check your credentials, and that "
                    f"they may encrypt and decrypt with it.\n{done.stderr.strip()}"
                )
            return done.stdout

        pulumi(["stack", "init", "--secrets-provider", key_url], "")
        yield pulumi, folder / f"Pulumi.{_NAME}.yaml"
