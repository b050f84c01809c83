"""Works out what a task needs on its nodes: the programs that its scripts call, and a login to an image registry."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skyiac.spec.loading.load import LoadedTask
    from skyiac.spec.tree import Findings


def without_comments(script: str | None) -> str:
    return re.sub(r"(^|\s)#.*", r"\1", script or "")


def calls(command: str, *scripts: str | None) -> bool:
    """Guesses whether any of the scripts runs `command`, by looking for that word in a command's position."""
    before = r"(?:^|[;&|({`!]|\b(?:then|do|else|if|time|exec|which|command -v)\b)"
    pattern = re.compile(rf"{before}[ \t]*(?:\w+=\S*[ \t]+)*{command}(?![\w.-])", re.MULTILINE)
    return any(pattern.search(without_comments(script)) for script in scripts)


def uses_conda(*scripts: str | None) -> bool:
    """Whether the scripts use conda without installing it themselves."""
    text = "\n".join(map(without_comments, scripts))
    if re.search(r"(?i)(miniconda|miniforge|mambaforge|anaconda)[\w.$(){} -]*\.sh\b", text):
        return False
    return calls("conda", text) or bool(re.search(r"\bsource activate\b|miniconda3/(etc|bin)/", text))


REGISTRY_VARIABLES = tuple(f"SKYPILOT_DOCKER_{part}" for part in ("SERVER", "USERNAME", "PASSWORD"))


def logs_in_to_a_registry(task: LoadedTask) -> bool:
    password = REGISTRY_VARIABLES[-1]
    return password in task.spec.secrets or bool(task.spec.envs.get(password))


def check_registry_login(task: LoadedTask, findings: Findings) -> None:
    if logs_in_to_a_registry(task):
        for name in (name for name in REGISTRY_VARIABLES if name not in task.spec.envs | task.spec.secrets):
            findings.errors.append(task.source.diagnostic(f"needs {name} too, to log in to the registry.", "envs"))
