"""The flags, or the arguments of the Python API, that override the fields of every task."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from skyiac.errors import Diagnostic, InputError
from skyiac.spec.env_files import leaked_secrets, read_env_file
from skyiac.spec.layers import layered, without_everywhere
from skyiac.spec.secret_files import remember_secret_file
from skyiac.spec.spellings import normal_config, normal_task
from skyiac.spec.text import read_text
from skyiac.spec.tree import Findings, Node, merged
from skyiac.spec.yaml_reader import parse_documents

_Value = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)]


@dataclass(frozen=True, kw_only=True)
class Overrides:
    resources: Mapping[str, object] = field(default_factory=dict)
    """Fields of `resources`. The text `none` removes one."""
    name: str | None = None
    """The task's name, which only a file with one task accepts."""
    num_nodes: int | None = None
    workdir: str | None = None
    envs: Mapping[str, _Value | None] = field(default_factory=dict)
    """Variables by name. A value of None is read from this process's environment."""
    secrets: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    env_file: Path | None = None
    secret_file: Path | None = None
    config: Sequence[str] = ()
    """Each entry is `section.key=value`, or the path of a config file."""
    reviewed_secrets: Sequence[str] | None = None
    """When a saved plan is applied: the secrets that its flags added.

    Any other secret goes only to the tasks that declare it.
    """

    def __post_init__(self) -> None:
        # Recording the file here keeps it out of later uploads, even if the command that it is given to fails.
        if isinstance(self.secret_file, str | os.PathLike):
            remember_secret_file(self.secret_file)

    def flags(self) -> list[str]:
        """Returns the overrides as command-line flags, without secrets or the values of envs."""
        valued = {_flag(key): value for key, value in self.resources.items()}
        valued |= {
            "--name": self.name,
            "--num-nodes": self.num_nodes,
            "--workdir": self.workdir,
            "--env-file": self.env_file,
        }
        return [
            *(f"{flag} {value}" for flag, value in valued.items() if value is not None),
            *(f"--env {name}" for name in self.envs),
            *(f"--config {setting}" for setting in self.config),
        ]


def _flag(resource: str) -> str:
    return {"accelerators": "--gpus"}.get(resource, "--" + resource.replace("_", "-"))


def secrets_in(overrides: Overrides) -> dict[str, str]:
    """Returns the values that `--secret-file` and `--secret` give, by name."""
    findings = Findings()
    found = read_env_file(overrides.secret_file, findings).variables
    found |= _from_flags(overrides.secrets, "--secret", findings)
    findings.raise_errors()
    return {name: node.text for name, node in found.items()}


class OverrideLayer:
    """Overrides whose files have been read, ready to be applied to any number of tasks."""

    def __init__(self, overrides: Overrides, findings: Findings, known_secrets: Collection[str] = ()) -> None:
        """A value for one of `known_secrets` is a secret, whichever flag brings it."""
        self._removed = [key for key, value in overrides.resources.items() if str(value).lower() == "none"]
        resources = {
            key: _flag_value(value, _flag(key))
            for key, value in overrides.resources.items()
            if key not in self._removed
        }
        fields = {"resources": Node(resources, "the command line")} if resources else {}
        if overrides.num_nodes is not None:
            fields["num_nodes"] = Node.of(overrides.num_nodes, "--num-nodes")
        if overrides.workdir is not None:
            fields["workdir"] = Node.of(os.path.abspath(os.path.expanduser(overrides.workdir)), "--workdir")
        self._env_file = read_env_file(overrides.env_file, findings)
        envs = self._env_file.variables | _from_flags(overrides.envs, "--env", findings)
        secrets = {name: envs.pop(name) for name in known_secrets if name in envs}
        secrets |= read_env_file(overrides.secret_file, findings).variables
        secrets |= _from_flags(overrides.secrets, "--secret", findings)
        for key, flag, variables in (("envs", "--env", envs), ("secrets", "--secret", secrets)):
            if variables:
                fields[key] = Node(variables, flag)
        self._values = {name: node.text for name, node in (envs | secrets).items()}
        self._known_secrets = known_secrets
        self._reviewed = overrides.reviewed_secrets
        self.secret_names = tuple(secrets)
        if self._reviewed:
            fields["secrets"] = Node(dict.fromkeys(self._reviewed, Node(None, "the plan")) | secrets, "--secret")
        self._task = normal_task(Node(fields, "the command line"), findings)
        self.config = [layer for setting in overrides.config if (layer := _config_layer(setting, findings))]

    def leaks(self, declared_secrets: Collection[str]) -> list[Diagnostic]:
        """Returns an error for each line of the env file whose reference would copy a secret into a plain env."""
        names = {*declared_secrets, *self._known_secrets, *self.secret_names, *(self._reviewed or ())}
        return leaked_secrets(self._env_file, names, [self._values[name] for name in names & self._values.keys()])

    def origin(self, path: tuple[str, ...]) -> Node:
        """Returns the flag or line that sets the field at `path`, or else a node for the whole command line."""
        as_secret = self._task.get("secrets", path[-1]) if path[0] == "envs" else None
        return self._task.get(*path) or as_secret or self._task

    def over(self, task: Node, secret_elsewhere: Collection[str] = ()) -> Node:
        """Returns `task` with the overrides applied.

        `secret_elsewhere` names the secrets of all tasks in the file, which are never passed on as plain envs.
        """
        if not task.is_map:
            return task
        if resources := task.get("resources"):
            task = task.with_field("resources", without_everywhere(resources, *self._removed))
        flags = self._task
        if self._reviewed is not None and (secrets := flags.get("secrets")):
            own = (task.get("secrets") or secrets.holding({})).fields
            wanted = {name: value for name, value in secrets.fields.items() if name in own or name in self._reviewed}
            flags = flags.with_field("secrets", secrets.holding(wanted)) if wanted else flags.without("secrets")
        # A value for a declared secret stays secret, whichever flag brought it.
        if (declared := task.get("secrets")) and (envs := flags.get("envs")):
            moved = {name: value for name, value in envs.fields.items() if name in declared.fields}
            flags = merged(Node({"secrets": envs.holding(moved)}, envs.file), flags)
            flags = flags.with_field("envs", envs.without(*moved))
        if envs := flags.get("envs"):
            flags = flags.with_field("envs", envs.without(*secret_elsewhere))
        if (secrets := flags.get("secrets")) and (envs := task.get("envs")):
            task = task.with_field("envs", envs.without(*secrets.fields))
        return task.holding(layered(task, flags).value)


def _flag_value(value: object, flag: str) -> Node:
    if flag == "--gpus" and isinstance(value, str) and "," in value:
        value = dict.fromkeys(value.strip("{}").split(","))
    return Node.of(value, flag)


def _from_flags(given: Mapping[str, str | None], flag: str, findings: Findings) -> dict[str, Node]:
    variables = {}
    for name, value in given.items():
        if not name.isidentifier():  # the message omits the name, which may be a secret's value
            findings.errors.append(Diagnostic("takes NAME or NAME=VALUE, with a name of letters, digits and _.", flag))
            continue
        if value is None and name not in os.environ:
            message = f"{name} is not set in this shell. Export it, or write {flag} {name}=VALUE."
            findings.errors.append(Diagnostic(message, flag))
        variables[name] = Node.of(os.environ.get(name, "") if value is None else value, flag)
    return variables


def _without_lines(node: Node) -> Node:
    if node.is_scalar:
        return replace(node, line=None)
    children = {key: _without_lines(child) for key, child in node.fields.items()}
    return Node(children if node.is_map else list(map(_without_lines, node.items)), node.file)


def _config_layer(setting: str, findings: Findings) -> Node | None:
    """Parses one `--config` argument. Returns None if it is empty or invalid."""
    key, equals, value = setting.partition("=")
    try:
        if equals:
            documents = parse_documents(value, "--config", findings) or [Node(None, "--config")]
        elif setting.endswith((".yaml", ".yml")) or os.path.exists(setting):
            documents = parse_documents(read_text(Path(setting), setting, findings.warnings), setting, findings)
        else:
            raise InputError([Diagnostic(f"'{setting}' is neither SECTION.KEY=VALUE nor a file.", "--config")])
    except InputError as error:
        findings.errors += error.diagnostics
        return None
    if not documents:
        return None
    layer = _without_lines(documents[0]) if equals else documents[0]
    for part in reversed(key.split(".") if equals else []):
        layer = Node({part: layer}, "--config")
    return normal_config(layer)
