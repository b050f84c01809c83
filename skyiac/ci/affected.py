"""Which of a project's stacks a change touches."""

import os
from collections.abc import Iterator
from pathlib import Path

from skyiac.git import Revision
from skyiac.planner.base_revision import project_at
from skyiac.spec.load import Loaded, load
from skyiac.spec.mounts import is_url
from skyiac.spec.project import YAML_SUFFIXES, Project


def affected_stacks(project: Project, revision: Revision) -> dict[str, bool]:
    """By name: whether its file has been deleted."""
    changed = revision.changed_paths()
    touched = {*changed, *(folder for path in changed for folder in path.parents)}
    for_all = {project.root / name for name in (".sky.yaml", *(f"Pulumi{suffix}" for suffix in YAML_SUFFIXES))}
    found = {}
    for name, file in project.stack_files().items():
        loaded = load(file, project, name=name, base=project.root)
        # What a broken stack reads is not known, and this change may be what has broken it.
        if (loaded.findings.errors and changed) or not touched.isdisjoint({file, *for_all, *_inputs(loaded)}):
            found[name] = False
    with revision.checked_out() as copy:
        before = project_at(revision, copy, project)
        gone = before.stack_files().keys() - project.stack_files().keys() if before else set()
    return found | dict.fromkeys(sorted(gone), True)


def _inputs(loaded: Loaded) -> Iterator[Path]:
    yield from loaded.own_files
    for task in loaded.tasks:
        for source in (task.spec.workdir, *task.spec.file_mounts.values()):
            if isinstance(source, str) and not is_url(source):
                path = loaded.base / os.path.expanduser(source)
                yield from (Path(os.path.abspath(path)), path.resolve())
