"""Starts a project. It never overwrites a file."""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from importlib import metadata, resources
from itertools import chain, count
from pathlib import Path

from skyiac import git
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Progress, Warned, ignore
from skyiac.names import ascii_name, safe_name
from skyiac.planner.folder_stacks import carry_over, folder_stacks, is_standing
from skyiac.plugins import descriptors
from skyiac.spec.location import parse_infra
from skyiac.spec.project import YAML_SUFFIXES, Project, project_in
from skyiac.state.backend import Backend
from skyiac.state.stack import StackState

_SOMEONES = "YOUR-ORG/skyiac@main"


def init(
    *,
    name: str | None = None,
    state: str | None = None,
    infra: str | None = None,
    action: str | None = None,
    emit: Emit = ignore,
) -> list[Path]:
    """In the current folder. Returns the files that it wrote."""
    here, action = Path.cwd(), action or _own_repository()
    _check(state, infra, action)
    existing = project_in([here])
    try:
        top = git.top_of(here)
    except SkyiacError:
        top = here
    name = existing.name if existing else safe_name(name or here.name)
    backend = f"backend:\n  url: {json.dumps(state)}" if state else "# backend:\n#   url: s3://BUCKET/skyiac"
    project = existing or Project(name, here, state)
    stack = _free_stack_name(project)
    facts = {
        "STACK": stack,
        "NAME": json.dumps(name, ensure_ascii=False),
        "BACKEND": backend,
        "INFRA": f"infra: {json.dumps(infra)}"
        if infra
        else f"# infra: TARGET  # one of {', '.join(descriptors())}; by default, the cheapest",
        "ACTION": action or _SOMEONES,
        "BRANCH": json.dumps(git.main_branch(top)),
        "FOLDER": json.dumps(os.path.relpath(here, top), ensure_ascii=False),
    }
    workflow = top / ".github" / "workflows" / ("skyiac.yml" if top == here else f"skyiac-{ascii_name(name)}.yml")
    files = {} if existing else {here / "Pulumi.yaml": "project.yaml"}
    if not (existing and existing.stack_files()):
        files |= {here / "stacks" / f"{stack}.yaml": "stack.yaml", here / "tasks" / "train.yaml": "task.yaml"}
    written = [
        path for path, template in (files | {workflow: "workflow.yml"}).items() if _write(path, template, facts, emit)
    ]
    _carry_over(project, written, emit)
    if existing and state and existing.backend_url != state:
        emit(Warned("Pulumi.yaml is there already, so --state was not used. `skyiac state move` moves a state."))
    elif not (existing.backend_url if existing else state):
        emit(Warned("The workflow needs shared state. Set backend.url in Pulumi.yaml before you push it."))
    if workflow in written and not action:
        emit(Warned(f"In {os.path.relpath(workflow)}, replace {_SOMEONES} with the repository that has skyiac."))
    first = next(iter(sorted(project.stack_files())), stack)
    advice = f"Meanwhile, try `skyiac plan {first} --offline`."
    emit(Progress(f"The workflow's first lines say what to set up on GitHub. {advice}"))
    return [Path(os.path.relpath(path)) for path in written]


def _at_hand(project: Project) -> tuple[Project, Backend]:
    """The project with a state that needs no login. A remote one that Pulumi.yaml names may not even exist yet."""
    with suppress(SkyiacError):
        if (backend := Backend.of(project)).folder or os.environ.get("SKYIAC_STATE"):
            return project, backend
    return (local := replace(project, backend_url=None)), Backend.of(local)


def _free_stack_name(project: Project) -> str:
    """A name for the sample stack that neither the project's own Pulumi program nor an earlier `up` has taken."""
    seen_as, backend = _at_hand(project)
    # Where the state cannot be seen, a program's stack may well have Pulumi's usual name.
    has_a_program = seen_as != project and (project.root / "Pulumi.yaml").exists()
    for name in chain([] if has_a_program else ["dev"], ["jobs"], (f"jobs-{number}" for number in count(2))):
        is_taken = any((project.root / f"Pulumi.{name}{suffix}").exists() for suffix in YAML_SUFFIXES)
        with suppress(SkyiacError, OSError):  # `up` looks again
            own = StackState(seen_as, name, backend)
            is_taken |= own.checkpoint().exists or bool(own.other_checkpoints())
            is_taken |= any(one.is_below(project.root) for one in folder_stacks(seen_as, backend, name))
        if not is_taken:
            return name
    raise AssertionError("the names never end")


def _carry_over(project: Project, written: list[Path], emit: Emit) -> None:
    """The stacks that were started in this folder become the project's. Each stays where it is stored."""
    seen_as, backend = _at_hand(project)
    try:
        stacks = [one for one in folder_stacks(seen_as, backend) if one.is_in_project and one.folder]
    except SkyiacError as error:
        emit(Warned(f"Could not look for stacks that were started in this folder. {error}"))
        return
    for carried in stacks:
        carry_over(project, carried, written)
    for stack in (one.stored for one in stacks if is_standing(one.stored)):
        emit(Progress(f"Stack {stack.name}, which was started in this folder, now belongs to the project."))
        if project.backend_url and not stack.project.backend_url and not os.environ.get("SKYIAC_STATE"):
            emit(
                Warned(
                    f"Stack {stack.name} stays in the state on this machine until it is destroyed, so others do not "
                    "see it. `skyiac state move`, with SKYIAC_STATE set to that state, moves it with all the rest."
                )
            )


def _check(state: str | None, infra: str | None, action: str | None) -> None:
    if state and not re.match(r"(file|s3|gs|postgres(ql)?)://.", state):
        raise SkyiacError("--state takes file://FOLDER, s3://BUCKET, gs://BUCKET or postgres://HOST/DATABASE.")
    if state and re.search(r"://[^/@]*:[^/@]*@|[?&]password=", state):
        raise SkyiacError("--state goes into git, so it must hold no password. Give that as PGPASSWORD.")
    if action and not re.fullmatch(r"[\w.-]+/[\w./-]+@[\w./-]+|\./[\w./-]*", action, re.ASCII):
        raise SkyiacError("--action takes OWNER/REPO@REF, or ./FOLDER for a copy of skyiac in this repository.")
    try:
        parse_infra(infra or "*")
    except ValueError as error:
        raise SkyiacError(f"--infra: {error}") from None


def _own_repository() -> str | None:
    """If pip installed skyiac from GitHub."""
    with suppress(metadata.PackageNotFoundError, ValueError, LookupError):
        origin = json.loads(metadata.distribution("skyiac").read_text("direct_url.json") or "")
        if found := re.search(r"github\.com[/:]([\w.-]+/[\w.-]+?)(\.git)?$", origin["url"]):
            return f"{found[1]}@{origin['vcs_info']['commit_id']}"
    return None


def _write(path: Path, template: str, facts: dict[str, str], emit: Emit) -> bool:
    text = (resources.files("skyiac.commands") / "templates" / template).read_text()
    if os.path.lexists(path):
        emit(Progress(f"{os.path.relpath(path)} is there already, and is kept."))
        return False
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(re.sub(r"<<(\w+)>>", lambda found: facts[found[1]], text), encoding="utf-8")
    return True
