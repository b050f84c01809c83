"""Finds the stacks of a project that a change touches."""

import os
from collections.abc import Iterator
from pathlib import Path

from skyiac.git import Revision
from skyiac.planner.base_revision import project_at
from skyiac.spec.loading.load import Loaded, load
from skyiac.spec.models.mounts import is_url
from skyiac.spec.project import YAML_SUFFIXES, Project


def affected_stacks(project: Project, revision: Revision) -> dict[str, bool]:
    """Maps the name of each stack that has changed since `revision` to whether its file was deleted."""
    changed = revision.changed_paths()
    touched = {*changed, *(folder for path in changed for folder in path.parents)}
    shared_files = {project.root / name for name in (".sky.yaml", *(f"Pulumi{suffix}" for suffix in YAML_SUFFIXES))}
    affected = {}
    for name, file in project.stack_files().items():
        loaded = load(file, project, name=name, base=project.root)
        # The inputs of a stack that fails to load are unknown, and this change may be what broke it.
        if (loaded.findings.errors and changed) or not touched.isdisjoint({file, *shared_files, *_inputs(loaded)}):
            affected[name] = False
    with revision.checked_out() as copy:
        before = project_at(revision, copy, project)
        deleted = before.stack_files().keys() - project.stack_files().keys() if before else set()
    return affected | dict.fromkeys(sorted(deleted), True)


def _inputs(loaded: Loaded) -> Iterator[Path]:
    yield from loaded.own_files
    for task in loaded.tasks:
        for source in (task.spec.workdir, *task.spec.file_mounts.values()):
            if isinstance(source, str) and not is_url(source):
                path = loaded.base / os.path.expanduser(source)
                yield from (Path(os.path.abspath(path)), path.resolve())
