"""Replaces `$NAME` and `${NAME}` with a task's envs, in the fields where SkyPilot does."""

import re

from skyiac.errors import InputError
from skyiac.spec.limits import MAX_EXPANDED_CHARACTERS
from skyiac.spec.tree import Findings, YamlNode

_FIELDS = ("workdir", "file_mounts", "volumes", "artifacts", "service")
_VARIABLE = re.compile(r"\$(?:\{([A-Za-z_]\w*)\}|([A-Za-z_]\w*))", re.ASCII)
_WITH_DEFAULT = re.compile(r"\$\{[A-Za-z_]\w*:?[-=?+]")


def variables_in(text: str) -> list[str]:
    return [braced or bare for braced, bare in _VARIABLE.findall(text)]


def substituted(task: YamlNode, findings: Findings) -> YamlNode:
    """Returns `task` with its envs filled in.

    Unknown names stay as written, and so do secrets, because these fields are stored and shown.
    """
    envs = task.get("envs")
    values = {name: env.value for name, env in envs.fields.items() if isinstance(env.value, str)} if envs else {}
    added = 0

    def in_text(text: str, node: YamlNode, field: str) -> str:
        nonlocal added
        added += sum(len(values.get(name, "")) for name in variables_in(text))
        if added > MAX_EXPANDED_CHARACTERS:
            message = f"with its variables filled in, passes the limit of {MAX_EXPANDED_CHARACTERS >> 20} MB."
            raise InputError([node.diagnostic(f"{message} Use fewer or shorter ones.", field)])
        if _WITH_DEFAULT.search(text):
            message = "${NAME:-default} works in scripts only. Give the default under 'envs'."
            findings.warnings.append(node.diagnostic(message, field))
        return _VARIABLE.sub(lambda match: values.get(match[1] or match[2], match[0]), text)

    def in_node(node: YamlNode, field: str) -> YamlNode:
        if isinstance(node.value, str):
            return node.with_value(in_text(node.value, node, field))
        if isinstance(node.value, list):
            return node.with_value([in_node(item, field) for item in node.value])
        if not node.is_map:
            return node
        fields: dict[str, YamlNode] = {}
        for written, child in node.fields.items():
            key = in_text(written, child, field)
            if key in fields:
                findings.errors.append(child.diagnostic(f"two keys both become '{key}'. Change one.", field))
            fields[key] = in_node(child, field)
        return node.with_value(fields)

    for field in _FIELDS:
        if found := task.get(field):
            task = task.with_field(field, in_node(found, field))
    return task
