"""SkyPilot's own two config files, which are read and never written."""

import os
from pathlib import Path

from pydantic import ValidationError

from skyiac.errors import InputError
from skyiac.spec.config import SERVER_SECTIONS, Config
from skyiac.spec.spellings import normal_config
from skyiac.spec.tree import Findings, Node
from skyiac.spec.yaml_reader import read_documents

_FILES = {"SKYPILOT_GLOBAL_CONFIG": "~/.sky/config.yaml", "SKYPILOT_PROJECT_CONFIG": ".sky.yaml"}


def skypilot_layers(base: Path, findings: Findings) -> list[Node]:
    """Returns the contents of SkyPilot's config files, weakest first. The project's file is looked for in `base`."""
    layers = []
    for variable, default in _FILES.items():
        chosen = os.environ.get(variable)
        path = Path(os.path.expanduser(chosen)) if chosen else base / os.path.expanduser(default)
        if not chosen and not os.path.exists(path):
            continue
        try:
            documents = read_documents(path, chosen or default, findings)
        except InputError as error:
            findings.errors += error.diagnostics
            continue
        layers += [_known_part(normal_config(document), findings) for document in documents[:1]]
    return layers


def _known_part(config: Node, findings: Findings) -> Node:
    """Returns `config` without the keys that skyiac does not use.

    An unknown key is not an error, because SkyPilot reads these files too and may know more keys.
    """
    unknown = [key for key in config.fields if key not in Config.known_keys()]
    config = config.without(*SERVER_SECTIONS, *unknown)
    try:
        Config.model_validate(config.data())
    except ValidationError as error:
        for details in error.errors():
            if details["type"] == "extra_forbidden":
                findings.warnings.append(config.says("is not known to skyiac, and is ignored.", *details["loc"]))
                config = _without_path(config, details["loc"])
    return config


def _without_path(node: Node, path: tuple[str | int, ...]) -> Node:
    first, rest = path[0], path[1:]
    if isinstance(first, int):
        return node.holding([_without_path(item, rest) if n == first else item for n, item in enumerate(node.items)])
    return node.with_field(first, _without_path(node.fields[first], rest)) if rest else node.without(first)
