"""Ignore files, with git's rules."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Rule:
    folder: str
    """Where the rule holds: empty, or ending in a slash."""
    pattern: re.Pattern[str]
    ignores: bool
    folders_only: bool
    file: str

    def names(self, path: str, is_folder: bool) -> bool:
        if (self.folders_only and not is_folder) or not path.startswith(self.folder):
            return False
        return self.pattern.match(path[len(self.folder) :]) is not None


@dataclass(frozen=True)
class Rules:
    rules: tuple[Rule, ...] = ()

    def extended(self, lines: Iterable[str], folder: str = "", file: str = "") -> "Rules":
        return Rules((*self.rules, *filter(None, (_parse(line, folder, file) for line in lines))))

    def deciding(self, path: str, *, is_folder: bool) -> Rule | None:
        """The last rule that names this very path. Its parents are the caller's business."""
        for rule in reversed(self.rules):
            if rule.names(path, is_folder):
                return rule
        return None

    def verdict(self, path: str, *, is_folder: bool) -> bool | None:
        """Whether the deciding rule ignores the path. None if no rule names it."""
        rule = self.deciding(path, is_folder=is_folder)
        return rule.ignores if rule else None

    def selects(self, path: str) -> bool:
        """For patterns that pick files out: the verdict on the file, else on its nearest folder."""
        verdict = self.verdict(path, is_folder=False)
        while verdict is None and (path := os.path.dirname(path)):
            verdict = self.verdict(path, is_folder=True)
        return bool(verdict)


def _parse(line: str, folder: str, file: str) -> Rule | None:
    line = re.sub(r"(?<!\\) +$", "", line)
    if line.startswith("#"):
        return None
    glob = line.removeprefix("!")
    folders_only, glob = glob.endswith("/"), glob.removesuffix("/")
    if not glob.strip("/"):
        return None
    glob = glob.removeprefix("/") if "/" in glob else f"**/{glob}"
    return Rule(folder, _compiled(glob), not line.startswith("!"), folders_only, file)


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    from wcmatch import glob

    # Runs of stars mean no more than one does, but would make matching take exponential time.
    parts = ["**" if re.fullmatch(r"\*{2,}", part) else re.sub(r"(?<!\\)\*+", "*", part) for part in pattern.split("/")]
    if parts[-1] == "**":  # what is inside a folder, not the folder
        parts.append("*")
    return re.compile(glob.translate("/".join(parts), flags=glob.GLOBSTAR | glob.DOTGLOB | glob.CASE)[0][0])
