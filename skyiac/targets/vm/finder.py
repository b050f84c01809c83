"""Asks a cloud only what an earlier pin has not found out."""

import json
from collections.abc import Mapping
from importlib import import_module
from typing import Any


class LookupCache:
    def __init__(self, cloud: str, known: Mapping[str, Any], *, offline: bool) -> None:
        self._cloud, self._known, self._offline = cloud, known, offline
        self.found: dict[str, Any] = {}

    def __call__(self, what: str, *arguments: object, otherwise: Any) -> Any:
        """`what` is a function in the cloud's `lookups`, from plain data to plain data. Offline it is `otherwise`."""
        key = f"{self._cloud} {what} {json.dumps(arguments)}"
        if key in self._known:
            self.found[key] = self._known[key]
        elif self._offline:  # which also spares loading the SDK
            return otherwise
        else:
            self.found[key] = getattr(import_module(f"skyiac.targets.{self._cloud}.lookups"), what)(*arguments)
        return self.found[key]
