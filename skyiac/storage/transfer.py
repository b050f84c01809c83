"""Moves objects between this machine and a bucket, with the rclone that nodes use too."""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from skyiac import folders
from skyiac.agent.protocol.wire import AgentError
from skyiac.agent.storage import programs
from skyiac.agent.storage.remotes import LOGIN_VARIABLES, Rclone, keys_in
from skyiac.agent.workdir import kept
from skyiac.errors import SkyiacError
from skyiac.names import first_few
from skyiac.storage.model import Remote

Say = Callable[[str], object]


def channel() -> str:
    """conda-forge, or the user's mirror of it."""
    if mirror := os.environ.get("SKYIAC_CONDA_CHANNEL"):
        return mirror
    import rattler

    return rattler.Channel("conda-forge").base_url


def programs_folder() -> Path:
    return folders.cache() / "programs"


def package_for_nodes(say: Say) -> Path:
    path = programs_folder() / os.path.basename(programs.PACKAGE)
    if not path.exists():
        say(f"fetching {programs.NAME} (first use only)")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as package:
            try:
                programs.download(channel(), package)
                programs.install(package, str(path.parent))
            except AgentError as error:
                raise SkyiacError(str(error)) from None
            os.link(package.name, f"{package.name}.whole")
            os.replace(f"{package.name}.whole", path)
    return path


def own_logins() -> dict[str, str]:
    """What rclone needs to act as the user, on the user's own machine."""
    wanted = (name for name in os.environ if LOGIN_VARIABLES.fullmatch(name) or name in ("HOME", "PATH"))
    return {name: os.environ[name] for name in wanted}


class Bucket:
    def __init__(self, remote: Remote, secrets: Mapping[str, str], say: Say) -> None:
        """Keys that are not among `secrets` come from the environment. A cloud's own bucket needs none."""
        wanted = remote.model_dump()
        given = keys_in(wanted, secrets) or keys_in(wanted, os.environ)
        if missing := [name for name in remote.keys if not given.get(name)]:
            if remote.endpoint:
                raise SkyiacError(f"{remote.url} takes {' and '.join(missing)}. Set that in the environment.")
            remote = remote.model_copy(update={"keys": (), "login": "identity"})
        self._say = say
        try:
            has_it = (programs_folder() / programs.NAME).exists()
            program = programs.rclone(str(programs_folder()), "" if has_it else channel())
            self._rclone = Rclone(program, remote.model_dump(), given if remote.keys else {})
        except AgentError as error:
            raise SkyiacError(str(error)) from None

    def upload(self, files: Mapping[str, str], may_replace: Mapping[str, str | None]) -> tuple[int, int, list[str]]:
        """`files` are by their path in the bucket. Returns the files and bytes sent, and the objects that were spared.

        They are compared by content, so another checkout of the same files sends nothing. `may_replace` has the SHA-256
        that each of those objects should have, or None for any. One that a job has changed is kept aside.
        """
        with tempfile.TemporaryDirectory(prefix="skyiac-upload-") as folder:
            tree, listing = f"{folder}/tree", Path(folder, "wanted")
            os.mkdir(tree)
            for name, source in files.items():
                os.makedirs(os.path.dirname(f"{tree}/{name}"), exist_ok=True)
                os.symlink(source, f"{tree}/{name}")
            try:
                marks = self._rclone.differences(tree)
            except AgentError as error:
                raise SkyiacError(str(error)) from None
            spared = {name for name, mark in marks.items() if mark == "*" and name not in may_replace}
            self._keep_aside(
                {name: sha for name, sha in may_replace.items() if sha and marks.get(name) == "*"}, listing
            )
            listing.write_text("".join(f"{name}\n" for name in marks.keys() - spared))
            flags = ("--copy-links", "--ignore-times", "--no-traverse", "--files-from-raw", str(listing))
            sent = self._copy("copy", *flags, tree, self._rclone.address) if len(marks) > len(spared) else (0, 0)
        return *sent, sorted(spared)

    def _keep_aside(self, expected: Mapping[str, str], listing: Path) -> None:
        if not expected:
            return
        listing.write_text("".join(f"{name}\n" for name in expected))
        with self._rclone.start(
            "hashsum", "sha256", "--download", "--files-from-raw", str(listing), self._rclone.address
        ) as run:
            found = {line[66:]: line[:64] for line in run.communicate()[0].split("\n")}
        folder = kept.new_folder_name().removeprefix("~/")
        for name in (changed := sorted(name for name in expected if found.get(name) != expected[name])):
            self._copy("copyto", f"{self._rclone.address}/{name}", f"{self._rclone.address}/{folder}/{name}")
        if changed:
            self._say(f"the bucket's own {first_few(changed)} was in the way, and is kept in it under {folder}")

    def download(self, name: str, target: str) -> tuple[int, int] | None:
        """None if there is no such file or folder."""
        try:
            if name and not self._rclone.first_name(f"/{name}"):
                return None
        except AgentError as error:
            raise SkyiacError(str(error)) from None
        return self._copy("copyto", "--ignore-times", f"{self._rclone.address}/{name}", target)

    def delete(self, name: str) -> None:
        self._copy("delete", "--include", f"/{name}", self._rclone.address)

    def _copy(self, verb: str, *arguments: str) -> tuple[int, int]:
        try:
            return self._rclone.copy(verb, *arguments, say=self._say)
        except AgentError as error:
            raise SkyiacError(str(error)) from None
