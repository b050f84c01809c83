"""The simulated user, who has a folder with task files, runs the real command and reads the disk."""

import fcntl
import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.stateful.model import SECRET, UPLOAD, Model, Settings
from tests.support import CACHE

HERE = Path(__file__).parent
TIMEOUT_SECONDS = 150
"""The limit only keeps a broken run from hanging."""

SETUP = """
bash install.sh
exec 9> ~/helper.lock; flock --shared 9
sleep 100000 > /dev/null 2>&1 &
"""


class User:
    def __init__(self, machine, random):
        self.machine, self.random = machine, random
        self.model = Model(Settings(rate="0", has_artifacts=random.random() < 0.7, python="python-a"))
        self.transcript = []
        """The steps so far, for the report of a failure."""
        self.printed = []
        """All that each command has printed."""
        self.commands = set()
        """The names of the commands that this step has run."""
        self._count = self._entries_read = 0
        machine.env["TOKEN"] = SECRET
        for name in ("python-a", "python-b"):
            machine.install(name, f'exec {shlex.quote(sys.executable)} "$@"')
        self._write_first_files()

    def _write_first_files(self):
        self.write(".gitignore", ".env\n")
        self.write("src/install.sh", f'# {UPLOAD}\n{{ echo "$RATE"; cat deps/*; }} > ~/tool\n')
        for path in ("trainer.txt", "notes.txt", "deps/base.txt"):
            self.write(f"src/{path}", self.new_text())
        self.write_task()
        step = {"resources": {"infra": "local"}, "workdir": "src", "run": self.script()}
        self.write("chain.yaml", json.dumps({"tasks": {"first": step, "second": step | {"after": ["first"]}}}))
        git = "git -c user.name=test -c user.email=test@example.com"
        script = f"{git} init -q -b main && {git} add . && {git} commit -qm first"
        subprocess.run(script, shell=True, check=True, cwd=self.machine.cwd, env=self.machine.env)

    def chance(self, probability):
        return self.random.random() < probability

    def number(self):
        self._count += 1
        return self._count

    def new_text(self, words=""):
        return f"{UPLOAD} {self.number()} {words}\n"

    def new_path(self):
        return self.machine.scratch / f"copy-{self.number()}"

    def note(self, text):
        self.transcript.append(f"    {text}")

    def script(self, *arguments):
        return shlex.join([sys.executable, "-IS", str(HERE / "job.py"), str(self.machine.marks), *arguments])

    def write(self, path, text):
        self.machine.write(path, text)
        self.model.folder[path] = text

    def delete(self, path):
        (self.machine.cwd / path).unlink()
        del self.model.folder[path]

    def write_task(self):
        settings = self.model.settings
        task = {
            "resources": {"infra": "local"},
            "config": {"local": {"python": str(self.machine.bin / settings.python)}},
            "workdir": "src",
            "envs": {"RATE": settings.rate},
            "secrets": {"TOKEN": None},
            "setup": SETUP,
            "run": self.script("results"),
        }
        self.write("train.yaml", json.dumps(task | ({"artifacts": ["results"]} if settings.has_artifacts else {})))

    def run(self, *arguments, is_a_check=False):
        running = self.machine.start(*arguments)
        if not is_a_check:
            self.commands.add(arguments[0])
            self.note(f"$ skyiac {shlex.join(map(str, arguments))}")
        try:
            running.process.wait(TIMEOUT_SECONDS)
        finally:
            self.printed.append(running.printed())
        result = running.finish(code=None)
        if result.code and not is_a_check:
            self.transcript[-1] += f"  # exit {result.code}"
        return result

    def apply_own_pulumi_program(self):
        """Applies the user's own Pulumi program with skyiac's engine, into the same state."""
        state = self.machine.data / "state"
        env = self.machine.env | {
            "PATH": f"{self.machine.env['PATH']}{os.pathsep}{CACHE / 'pulumi/bin'}",
            "PULUMI_BACKEND_URL": f"file://{state}",
            "PULUMI_CONFIG_PASSPHRASE": "the user's own",
            "PULUMI_SKIP_UPDATE_CHECK": "true",
        }
        self.note("$ pulumi up --stack dev")
        subprocess.run([sys.executable, "-P", HERE / "foreign.py"], check=True, cwd=self.machine.cwd, env=env)
        self.model.foreign = self.foreign_checkpoint()

    def foreign_checkpoint(self):
        path = self.machine.data / "state/.pulumi/stacks/platform/dev.json"
        return path.read_bytes() if path.exists() else None

    def copy_state(self, source, destination):
        shutil.rmtree(destination, ignore_errors=True)
        shutil.copytree(source, destination, symlinks=True)

    @contextmanager
    def open_gate(self):
        """Jobs wait halfway while the gate is shut, so the test decides which of them overlap."""
        self.machine.mark("gate")
        yield
        (self.machine.marks / "gate").unlink()

    @contextmanager
    def new_journal_entries(self):
        """No job writes anything until the block ends."""
        with open(self.machine.marks / "journal", "a+") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            journal.seek(0)
            entries = [json.loads(line) for line in journal.readlines()[self._entries_read :]]
            self._entries_read += len(entries)
            yield entries

    def node_homes(self, task="train"):
        return [folder / "home" for folder in self.machine.nodes() if folder.name == f"{task}-0"]

    def node_marks(self):
        """Tells apart the nodes of `train` that exist, by a file that each gets when it is first seen."""
        paths = [home / "mark" for home in self.node_homes()]
        for path in paths:
            if not path.exists():
                path.write_text(f"node {self.number()}")
        return [path.read_text() for path in paths]


def read_files(folder):
    """The content of each regular file under a folder. Links are not followed."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(FileNotFoundError):
                if not path.is_symlink() and path.is_file():
                    found[path] = path.read_bytes()
    return found
