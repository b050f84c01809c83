"""The providers' plugins. The engine downloads the version that goes with the installed SDK."""

import re
import shutil
from collections.abc import Iterable
from functools import cache
from importlib import metadata

from skyiac import provider
from skyiac.engine.install import pulumi_home


def package_of(resource_type: str) -> str:
    return resource_type.partition(":")[0]


@cache
def plugin_version(package: str) -> str:
    return provider.VERSION if package == "skyiac" else metadata.version(f"pulumi_{package}")


def any_on_path(resource_types: Iterable[str]) -> bool:
    """One on the PATH is how a machine with no way to download gets it."""
    packages = set(map(package_of, resource_types)) - {"skyiac"}
    return any(shutil.which(f"pulumi-resource-{package}") for package in packages)


def missing_plugin_advice(error_text: str, resource_types: Iterable[str], cli: str) -> str | None:
    if not re.search(r"no resource plugin|(download|install)\w* (resource )?(plugin|provider)", error_text):
        return None
    package = next((one for one in map(package_of, resource_types) if one != "skyiac" and one in error_text), None)
    if package is None:
        return None
    version = plugin_version(package)
    return (
        f"The engine could not download Pulumi's {package} plugin, {version}. Nothing was changed. Check the network "
        f"and proxy settings, or fetch it from github.com/pulumi/pulumi-{package}/releases on another machine. Then "
        f"put pulumi-resource-{package} on the PATH, or run\n"
        f"  PULUMI_HOME='{pulumi_home()}' '{cli}' plugin install resource {package} {version} --file ARCHIVE\n"
        f"The engine said: {error_text.strip().splitlines()[0]}"
    )
