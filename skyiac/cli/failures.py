"""Turns the exception that ended a command into messages, a JSON document and an exit code."""

import sys
from contextlib import suppress
from dataclasses import asdict

import typer

from skyiac.cli.json_output import has_printed_document, print_document
from skyiac.errors import Diagnostic, ExitCode, InputError, SkyiacError, cause_of
from skyiac.views.text import Style


def report_failure(error: BaseException, *, as_json: bool) -> ExitCode:
    """Writes the error to standard error.

    With `as_json` it also prints a document, unless the command has printed one.
    """
    diagnostics = _diagnostics(error)
    code = error.exit_code if isinstance(error, SkyiacError) else ExitCode.ERROR
    if isinstance(error, typer.TyperException):
        error.show()  # type: ignore[attr-defined]
    else:
        for diagnostic in diagnostics:
            print(Style(sys.stderr)(f"error: {diagnostic}", "red"), file=sys.stderr)
    if as_json and not has_printed_document():
        document = {
            "format_version": 1,
            "exit_code": code,
            "errors": [str(diagnostic) for diagnostic in diagnostics],
            "diagnostics": [{"severity": "error", **asdict(diagnostic)} for diagnostic in diagnostics],
        }
        # Standard output itself may be what has failed.
        with suppress(OSError):
            print_document(document)
    return code


def _diagnostics(error: BaseException) -> list[Diagnostic]:
    if isinstance(error, InputError):
        return error.diagnostics
    if isinstance(error, typer.TyperException):
        message = error.format_message()
    elif isinstance(error, KeyboardInterrupt):
        message = "Interrupted. What was finished is recorded, and the same command will go on from there."
    elif (cause := cause_of(error)) is not None:
        message = cause
    else:
        message = f"Unexpected {type(error).__name__}. This is a bug in skyiac; --debug shows the details."
    return [Diagnostic(message)]
