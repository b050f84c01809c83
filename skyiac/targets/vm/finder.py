"""Asks a cloud only what an earlier pin has not found out."""

import json
from collections.abc import Mapping
from typing import Any


class LookupCache:
    def __init__(self, cloud: str, lookups: object, known: Mapping[str, Any], *, offline: bool) -> None:
        self._cloud, self._known, self._offline = cloud, known, offline
        self._lookups = lookups
        self.found: dict[str, Any] = {}

    def __call__(self, what: str, *arguments: object, otherwise: Any) -> Any:
        """Calls the function `what` of `lookups`, or returns `otherwise` when offline. Answers are plain data."""
        key = f"{self._cloud} {what} {json.dumps(arguments)}"
        if key in self._known:
            self.found[key] = self._known[key]
        elif self._offline:  # which also spares loading the SDK
            return otherwise
        else:
            self.found[key] = getattr(self._lookups, what)(*arguments)
        return self.found[key]
