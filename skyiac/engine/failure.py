"""The error for a failed engine run. It has its own module so that it can be caught without loading Pulumi."""

from collections.abc import Mapping

from skyiac.errors import SkyiacError
from skyiac.graph import Key


class EngineError(SkyiacError):
    def __init__(self, details: str, error_texts: Mapping[Key, str]) -> None:
        super().__init__(f"{details}\nWhat it finished is recorded; the same command will go on from there.")
        self.details, self.error_texts = details, error_texts
        """The providers' error messages, by resource."""
