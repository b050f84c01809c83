"""Registers a graph with the running Pulumi program."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pulumi

from skyiac.engine.install import install_plugin
from skyiac.engine.plugins import package_of, plugin_version
from skyiac.errors import SkyiacError
from skyiac.graph import REF, TASK_COMPONENT, Graph, Resource, is_ref
from skyiac.names import digest
from skyiac.targets.registry import target_of

Keys = Collection[tuple[str, str]]


def register(graph: Graph, settled: Keys) -> None:
    """Registers every resource of the graph.

    Resources in `settled` stay as they are, even if a refresh found that others have changed them.
    """
    providers: dict[str, pulumi.ProviderResource] = {}
    shared: list[pulumi.Resource] = []
    made: dict[str, pulumi.CustomResource] = {}

    def provider_of(resource: Resource) -> pulumi.ProviderResource | None:
        if resource.provider is None:
            return None
        package = package_of(resource.type)
        # The stored name is preferred, because a provider adds defaults to its stored settings, which changes the
        # digest.
        name = resource.provider_name or f"{package}-{digest(resource.provider)[:8]}"
        if name not in providers:
            options = pulumi.ResourceOptions(version=plugin_version(package))
            providers[name] = pulumi.ProviderResource(package, name, dict(resource.provider), options)
        return providers[name]

    def resolved(value: Any) -> Any:
        if is_ref(value):
            return pulumi.Output.concat(value.get("prefix", ""), made[value[REF]].id)
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        return list(map(resolved, value)) if isinstance(value, list) else value

    for group in sorted(graph, key=lambda group: group.is_task):
        parent = pulumi.ComponentResource(TASK_COMPONENT, str(group))
        for resource in graph[group]:
            earlier = [made[name] for name in map("::".join, resource.after) if name in made]
            options = pulumi.ResourceOptions(
                parent=parent,
                provider=provider_of(resource),
                version=None if resource.provider is not None else plugin_version(package_of(resource.type)),
                depends_on=[*shared[-1:], *earlier],
                ignore_changes=_ignored(resource, settled),
                protect=resource.protect or None,
            )
            registered = pulumi.CustomResource(resource.type, resource.name, resolved(resource.inputs), options)
            made["::".join(resource.key)] = registered
            if not group.is_task:
                shared.append(registered)


def _ignored(resource: Resource, settled: Keys) -> list[str] | None:
    """Returns the inputs whose changes the engine is to ignore."""
    capacity = target_of(resource.type).capacity
    keys = dict.fromkeys([*resource.inputs, *(capacity.filled_in.get(resource.type, ()) if capacity else ())])
    if resource.provider is not None and resource.key in settled:
        return list(keys)
    return None if resource.updatable is None else [key for key in keys if key not in resource.updatable]


def preview_under_plain_pulumi(graph_of: Callable[[str], tuple[Graph, Keys]]) -> None:
    """Runs as a project's own Pulumi program, and allows only a preview. `graph_of` takes the stack's name."""
    try:
        stack = pulumi.get_stack()
        if not pulumi.runtime.is_dry_run():
            raise SkyiacError(f"`pulumi up` would skip policy and the ledger. Run `skyiac up {stack}` instead.")
        install_plugin(Path(os.environ.get("PULUMI_HOME") or Path.home() / ".pulumi"))
        register(*graph_of(stack))
    except SkyiacError as error:
        raise pulumi.RunError(str(error)) from None  # Pulumi shows a RunError without a traceback.
