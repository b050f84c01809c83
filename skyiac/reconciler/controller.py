"""What a controller is given when it starts. It goes as a secret does, and is stored nowhere."""

import json
import os
import sys
from pathlib import Path

import skyiac
from skyiac.agent.node.files import FILE, FOLDER, Entry
from skyiac.spec.controller import SOURCE
from skyiac.state.approval import Approval, ApprovedTask
from skyiac.state.stack import StackState
from skyiac.targets.registry import is_on_this_machine
from skyiac.uploads.hashes import hash_file
from skyiac.uploads.manifest import Manifest

VARIABLE = "SKYIAC_HANDOVER"


def handover(stack: StackState, task: ApprovedTask, approval: Approval) -> dict[str, str]:
    project = stack.project
    facts = {"project": project.stored_name, "stack": stack.name}
    if not is_on_this_machine(task.pin):
        return {VARIABLE: json.dumps(facts | {"root": ".", "environment": {"SKYIAC_STATE": str(stack.backend)}})}
    # Here it is the user, like any process that they start, but for the secrets that it was not to have.
    withheld = {name for one in approval.tasks for name in one.job.secret_names}
    environment = {name: value for name, value in os.environ.items() if name not in withheld}
    if folder := stack.backend.folder:
        environment |= {} if stack.backend.is_default else {"SKYIAC_STATE": str(folder)}
    else:
        environment.setdefault("SKYIAC_STATE", project.backend_url or "")
    here = {"root": str(project.root), "environment": environment}
    return {VARIABLE: json.dumps(facts | here), "SKYIAC_PYTHON": sys.executable}


def own_code(task: ApprovedTask) -> Manifest:
    if is_on_this_machine(task.pin):
        return Manifest()
    package = Path(skyiac.__file__).parent
    entries, sources = [Entry(SOURCE, FOLDER, 0o755, 0, "")], {}
    for path in (path for path in (package, *sorted(package.rglob("*"))) if "__pycache__" not in path.parts):
        place = f"{SOURCE}/{path.relative_to(package.parent)}"
        if path.is_dir():
            entries.append(Entry(place, FOLDER, 0o755, 0, ""))
        else:
            entries.append(Entry(place, FILE, 0o644, path.stat().st_size, hash_file(str(path))))
            sources[place] = str(path)
    return Manifest(entries, sources=sources)
