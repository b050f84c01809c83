"""Guesses what a task's scripts need, from their text."""

import re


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
