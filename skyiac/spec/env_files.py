"""Reads `--env-file` and `--secret-file` as python-dotenv does, and keeps track of what each value refers to."""

import io
import os
from collections import ChainMap
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from skyiac.errors import Diagnostic, InputError
from skyiac.spec.limits import MAX_ENV_BYTES, MAX_EXPANDED_CHARACTERS
from skyiac.spec.spellings import LOGIN_LIKE
from skyiac.spec.text import read_text
from skyiac.spec.tree import Findings, Node

_SHORTEST_DISTINCTIVE_SECRET = 8
"""A shorter value, such as `1`, can be part of another variable by chance."""


@dataclass(frozen=True)
class Reference:
    """One `${NAME}` in the value of the variable `variable`."""

    variable: str
    name: str
    value: str = field(repr=False)
    is_from_shell: bool
    file: str
    line: int


@dataclass(frozen=True)
class EnvFile:
    variables: dict[str, Node] = field(default_factory=dict, repr=False)
    references: list[Reference] = field(default_factory=list)


def read_env_file(path: Path | None, findings: Findings) -> EnvFile:
    """Reads the file, adding errors to `findings`. No error quotes a line, because the line may hold a secret."""
    if path is None:
        return EnvFile()
    try:
        return _parse_with_references(read_text(path, str(path), findings.warnings), str(path), findings)
    except InputError as error:
        findings.errors += error.diagnostics
        return EnvFile()


def leaked_secrets(file: EnvFile, secret_names: Collection[str], secret_values: Collection[str]) -> list[Diagnostic]:
    """Returns an error for each reference that would copy a secret into a plain env."""
    distinctive = [value for value in secret_values if len(value) >= _SHORTEST_DISTINCTIVE_SECRET]
    errors = []
    for reference in file.references:
        if reference.variable in secret_names:
            continue
        name = reference.name
        if name in secret_names or any(value in reference.value for value in distinctive):
            what = f"the secret {name}"
        elif reference.is_from_shell and LOGIN_LIKE.search(name):
            what = f"this shell's {name}, which looks like a secret"
        else:
            continue
        message = (
            f"refers to {what}, but envs are stored and shown. "
            f"Declare {reference.variable} under 'secrets', or build its value in the script."
        )
        errors.append(Diagnostic(message, reference.file, reference.line, reference.variable))
    return errors


def _parse_with_references(text: str, shown: str, findings: Findings) -> EnvFile:
    """Does what `dotenv_values` does, one line at a time, so that the limits apply before a value is built."""
    from dotenv.variables import Variable, parse_variables

    file, characters = EnvFile(), 0
    earlier: dict[str, str | None] = {}
    known = ChainMap[str, str | None](earlier, dict(os.environ))
    for line, name, written in _assignments(text, shown, findings):
        if written is None:
            findings.warnings.append(Diagnostic("has no =, so it sets nothing. Write NAME=VALUE.", shown, line))
            earlier[name] = None
            file.variables.pop(name, None)
            continue
        atoms = list(parse_variables(written))
        parts = [atom.resolve(known) for atom in atoms]
        length = sum(map(len, parts))
        characters += length
        if length > MAX_ENV_BYTES:
            message = f"passes the limit of {MAX_ENV_BYTES:,} bytes for one value. Put such data in a file."
            raise InputError([Diagnostic(message, shown, line)])
        if characters > MAX_EXPANDED_CHARACTERS:
            message = f"with its references filled in, passes the limit of {MAX_EXPANDED_CHARACTERS >> 20} MB."
            raise InputError([Diagnostic(f"{message} Put such data in files.", shown, line)])
        for atom, part in zip(atoms, parts, strict=True):
            if not isinstance(atom, Variable):
                continue
            is_from_shell = atom.name not in earlier and atom.name in os.environ
            file.references.append(Reference(name, atom.name, part, is_from_shell, shown, line))
            if atom.default is None and known.get(atom.name) is None:
                message = "has a ${...} that neither an earlier line nor this shell sets, so that part is empty."
                findings.warnings.append(Diagnostic(message, shown, line))
        earlier[name] = value = "".join(parts)
        file.variables[name] = Node(value, shown, line, value)
    return file


def _assignments(text: str, shown: str, findings: Findings) -> Iterator[tuple[int, str, str | None]]:
    """Yields line, name and unresolved value. A line that python-dotenv would skip as unparsable is an error."""
    from dotenv.parser import parse_stream

    for entry in parse_stream(io.StringIO(text)):
        written = entry.original.string
        line = entry.original.line + written[: len(written) - len(written.lstrip())].count("\n")
        if entry.error:
            findings.errors.append(Diagnostic("is not NAME=VALUE. Check the = and the quotes.", shown, line))
        elif entry.key is not None and not (entry.key.isascii() and entry.key.isidentifier()):
            message = "does not start with a name of letters, digits and _. Quote a value that has several lines."
            findings.errors.append(Diagnostic(message, shown, line))
        elif entry.key is not None:
            yield line, entry.key, entry.value
