"""The errors that users see, and the exit codes that scripts see."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from enum import IntEnum


class ExitCode(IntEnum):
    DONE = 0
    ERROR = 1
    CHANGES = 2
    JOB_FAILED = 100
    NOT_FINISHED = 101
    NOT_FOUND = 102
    CANCELLED = 103


def worst(codes: Iterable[ExitCode]) -> ExitCode:
    """Combines the exit codes of several tasks into the most serious one."""
    seen = set(codes)
    ranking = (ExitCode.ERROR, ExitCode.JOB_FAILED, ExitCode.CANCELLED, ExitCode.NOT_FINISHED)
    return next((code for code in ranking if code in seen), ExitCode.DONE)


@dataclass(frozen=True)
class Diagnostic:
    """One finding about the input. `file` is a path, or the flag that gave the value."""

    message: str
    file: str | None = None
    line: int | None = None
    field: str | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(part for part in (place, self.field, self.message) if part)


def in_reading_order(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Sorts by file and line, and drops the repeats that arise when several tasks share a file or defaults."""
    return sorted(dict.fromkeys(diagnostics), key=lambda found: (found.file or "", found.line or 0))


class SkyiacError(Exception):
    """A failure whose message says what happened and what to do next."""

    exit_code = ExitCode.ERROR


class InputError(SkyiacError):
    """Reports all the errors in the input at once."""

    def __init__(self, diagnostics: Iterable[Diagnostic]) -> None:
        self.diagnostics = in_reading_order(diagnostics)
        super().__init__("\n".join(map(str, self.diagnostics)))

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.diagnostics,)


class NotFoundError(SkyiacError):
    """The stack, task or job does not exist."""

    exit_code = ExitCode.NOT_FOUND


def cause_of(error: BaseException) -> str | None:
    """Returns the message for an exception caused by the user's input or machine, or None for a bug in skyiac."""
    if isinstance(error, SkyiacError | OSError):
        return str(error)
    if type(error) is RuntimeError and isinstance(error.__context__, OSError):
        # Before Python 3.13, pathlib reports a loop of symbolic links in this way.
        return str(error.__context__)
    if isinstance(error, UnicodeEncodeError):
        return f"A name or an argument is not valid {error.encoding.upper()}. Rename it, or type it in a UTF-8 locale."
    return None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a sentence to append to a message, or an empty string if no known word is close."""
    by_lower_case = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower_case, cutoff=0.65)
    # Swapped letters are the likeliest typo, so words with the same letters come first.
    close.sort(key=lambda other: sorted(other) != sorted(word.lower()))
    return f" Did you mean '{by_lower_case[close[0]]}'?" if close else ""
