"""The contexts in the user's kubeconfig. Reading them runs no plugin and asks no cluster."""

import os
from dataclasses import dataclass, field

import yaml

from skyiac.errors import SkyiacError, did_you_mean


@dataclass
class Contexts:
    current: str | None = None
    namespaces: dict[str, str] = field(default_factory=dict)
    """By context."""

    def why_not(self, context: str | None) -> str | None:
        if context in self.namespaces:
            return None
        if not self.namespaces:
            return (
                f"there is no kubeconfig with a context at {search_path()}. Get one for the cluster, or set KUBECONFIG."
            )
        choices = f" It has {', '.join(self.namespaces)}."
        if context is None:
            return f"the kubeconfig has no current context. Name one, as in --infra k8s/CONTEXT.{choices}"
        return f"the kubeconfig has no context '{context}'.{did_you_mean(context, self.namespaces) or choices}"


def search_path() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def files() -> list[str]:
    paths = map(os.path.expanduser, search_path().split(os.pathsep))
    return [path for path in paths if os.path.isfile(path) and os.path.getsize(path)]


def contexts() -> Contexts:
    """As with kubectl, the first file to say something has the last word."""
    found = Contexts()
    for path in files():
        try:
            with open(path, "rb") as file:
                config = yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
            found.current = found.current or config.get("current-context") or None
            for entry in config.get("contexts") or ():
                found.namespaces.setdefault(str(entry["name"]), str(entry["context"].get("namespace") or "default"))
        except (OSError, yaml.YAMLError, AttributeError, LookupError, TypeError) as error:
            # The parser's own message would quote the file, which holds credentials.
            mark = getattr(error, "problem_mark", None)
            cause = error.strerror if isinstance(error, OSError) else f"line {mark.line + 1}" if mark else "wrong form"
            raise SkyiacError(f"{path} cannot be read as a kubeconfig ({cause}). Mend it, or set KUBECONFIG.") from None
    return found
