"""Finds out whether a command failed in a setup script that went on, and succeeded as a whole.

Bash's traps report each status that is not 0, for the script and for the bash scripts in the workdir that it runs.
"""

from __future__ import annotations

import os
import re
import shlex
from contextlib import suppress
from typing import Container

from ..node.paths import ScriptRunFiles

# The last argument keeps $_ as it was, and the redirection keeps the traps out of the output of `set -x`.
_TRAPS = """\
__skyiac_note() {{
  case ${{BASH_SOURCE[1]-$0}} in {script}|"$HOME"/sky_workdir/*|[!/]*) ;; *) return 0 ;; esac
  case $2 in *[1-9]*)
    [ "$1$2" = "DEBUG${{__skyiac_status-}}" ] ||
      printf '%s\\0' "${{__skyiac_file-}}" "$2" "${{__skyiac_command-}}" >>{report} || : ;;
  esac
  [ "$1" = DEBUG ] || return 0
  if [ "$BASH_COMMAND" = wait ]; then  # which would succeed whatever it waited for
    for __skyiac_job in $(jobs -p); do
      wait "$__skyiac_job" || printf '%s\\0' "${{__skyiac_file-}}" $? wait >>{report} || :
    done
  fi
  __skyiac_status=$2 __skyiac_command=$BASH_COMMAND __skyiac_file=${{BASH_SOURCE[1]-$0}}
  case $__skyiac_file in /*) ;; *) __skyiac_file=$__skyiac_folder/$__skyiac_file ;; esac
}}
case $0 in {script}|"$HOME"/sky_workdir/*|[!/]*)
  if [ -f "$0" ]; then
    __skyiac_folder=$PWD
    set -E -T
    trap '{{ __skyiac_note ERR "${{PIPESTATUS[*]}}" "$_"; }} 2>/dev/null' ERR
    trap '{{ : "$_"; }} 2>/dev/null' EXIT
    trap '{{ __skyiac_note DEBUG "${{PIPESTATUS[*]}}" "$_"; }} 2>/dev/null' DEBUG
  fi
esac
"""

# A non-zero status of these commands is an answer, not a failure.
_QUESTION = re.compile(
    r"(\[|\(\(|(test|[ef]?grep|pgrep|command -[vV]|which|type|hash|cmp|diff|read|getopts|let|false|return)\b)"
)
_BROKEN_PIPE = "141"


def traps(run: ScriptRunFiles) -> str:
    """Returns the lines that set the traps in the script's shell, which passes them to other shells through a file."""
    text = _TRAPS.format(script=shlex.quote(run.script), report=shlex.quote(run.failures))
    with open(run.traps, "wb") as file:
        file.write(os.fsencode(text))
    return f'[ -n "${{BASH_ENV-}}" ] || export BASH_ENV={shlex.quote(run.traps)}\n{text}'


def first_failure(run: ScriptRunFiles, uploads: Container[str]) -> str | None:
    """Returns the first command that failed.

    A downloaded script, such as an installer, counts only by its exit code.
    """
    with suppress(FileNotFoundError), open(run.failures, "rb") as file:
        fields = iter(map(os.fsdecode, file.read().split(b"\0")))
        for script, statuses, command in zip(fields, fields, fields):
            is_own = script == run.script or os.path.normpath(script) in uploads
            if is_own and _is_a_failure(statuses.split(), command, script):
                return command
    return None


def _is_a_failure(statuses: list[str], command: str, script: str) -> bool:
    """True if a pipeline's statuses show a failure that the script did not test for. `command` is its last command."""
    *earlier, last = statuses
    if all(status in ("0", _BROKEN_PIPE) for status in earlier) and (last == "0" or _QUESTION.match(command)):
        return False
    start = r"\s+".join(map(re.escape, command.split()[:2]))
    with suppress(OSError), open(script, "rb") as file:
        is_tested = rf"^[^#\n]*?\b(if|elif|while|until)\s+(!\s+)?([^;\n]*(\||&&)\s*)?{start}"
        return not re.search(is_tested, os.fsdecode(file.read()), re.MULTILINE)
    return True
