"""Resolves a section of the config for one task in one pool, cluster or partition."""

from collections.abc import Sequence
from functools import reduce

from skyiac.errors import Diagnostic
from skyiac.spec.tree import YamlNode, merged
from skyiac.targets.api.placement import PlacementQuery


def settings_for(query: PlacementQuery, section: str, *narrower: Sequence[str]) -> YamlNode:
    """Merges the section over all layers. In a layer a narrower path beats general values; a later layer beats both."""
    scopes = (layer.get(section, *path) for layer in query.task.config_layers for path in ((), *narrower))
    return reduce(merged, filter(None, scopes), YamlNode({}, ""))


def about(settings: YamlNode, section: str, message: str, *path: str) -> Diagnostic:
    return YamlNode({"config": YamlNode({section: settings}, "")}, "").diagnostic(message, "config", section, *path)
