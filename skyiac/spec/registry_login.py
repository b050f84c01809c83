"""How a task logs in to the registry of a private image."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skyiac.spec.load import LoadedTask
    from skyiac.spec.tree import Findings

REGISTRY_VARIABLES = tuple(f"SKYPILOT_DOCKER_{part}" for part in ("SERVER", "USERNAME", "PASSWORD"))


def logs_in_to_a_registry(task: LoadedTask) -> bool:
    password = REGISTRY_VARIABLES[-1]
    return password in task.spec.secrets or bool(task.spec.envs.get(password))


def check_registry_login(task: LoadedTask, findings: Findings) -> None:
    if logs_in_to_a_registry(task):
        for name in (name for name in REGISTRY_VARIABLES if name not in task.spec.envs | task.spec.secrets):
            findings.errors.append(task.source.says(f"needs {name} too, to log in to the registry.", "envs"))
