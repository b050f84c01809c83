"""Records where a project's secret files are, so that other stacks, checkouts and machines do not upload them."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from skyiac.state.ledger import parse_stored
from skyiac.state.stack import StackState

_NAME = "secret-files.json"


def secret_paths(stack: StackState) -> list[Path]:
    """Returns the paths of the secret files of every stack in this stack's project."""
    projects = {stack.project, replace(stack.project, stored_as=None)} if stack.project.is_declared else {stack.project}
    stacks = [
        StackState(project, name, stack.backend)
        for project in projects
        for name in stack.store.names(f"skyiac/projects/{project.stored_name}")
    ]
    if stack.backend.folder:
        listed = list(map(_paths_of, stacks))
    else:
        with ThreadPoolExecutor() as pool:
            listed = list(pool.map(_paths_of, stacks))
    return [stack.project.root / path for paths in listed for path in paths]


def note_secret_paths(stack: StackState, known: Iterable[str]) -> None:
    """Records those of the absolute paths in `known` that are inside the project. The caller holds the stack's lock."""
    root = stack.project.root
    inside = (str(Path(path).relative_to(root)) for path in known if Path(path).is_relative_to(root))
    # A stack that was started outside a project is stored with the stacks of other folders, where these paths do not
    # apply.
    is_in_its_project = stack.project.is_declared and stack.project.stored_name == stack.project.name
    paths = {*_paths_of(stack), *(inside if is_in_its_project else ())}
    raw = json.dumps({"format_version": 1, "paths": sorted(paths)}).encode()
    if stack.store.read(stack.key(_NAME)) != raw:
        stack.store.write(stack.key(_NAME), raw)


def _paths_of(stack: StackState) -> list[str]:
    if (raw := stack.store.read(key := stack.key(_NAME))) is not None:
        return parse_stored(lambda raw: list(map(str, json.loads(raw)["paths"])), raw, key)
    # A stack without that record has its secret files listed with the env files of its latest approval.
    serials = [name.removesuffix(".json") for name in stack.store.names(stack.key("approvals"))]
    latest = max(filter(str.isdigit, serials), key=int, default=None)
    if latest is None or (raw := stack.store.read(key := stack.key("approvals", f"{latest}.json"))) is None:
        return []
    return parse_stored(_secret_files_in, raw, key)


def _secret_files_in(approval: bytes) -> list[str]:
    fields = json.loads(approval)
    env_files = {os.path.basename(flag.partition(" ")[2]) for flag in fields["flags"] if flag.startswith("--env-file ")}
    return [path for path in fields["variable_files"] if os.path.basename(path) not in env_files]
