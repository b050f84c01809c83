"""The ignore rules that a source inherits from its repository: those in files that are not uploaded with it."""

import codecs
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from skyiac.uploads.ignore import Rule, Rules
from skyiac.uploads.repository import Repository

_ANY_NAME = "a-name-that-only-a-wildcard-matches"
_PLACEHOLDERS = (".", "README")
"""How the names of the files start that keep an otherwise ignored folder in a repository."""


@dataclass(frozen=True)
class _Tracked:
    repository: Repository
    folder: str

    @cached_property
    def paths(self) -> set[str]:
        """Git is asked only once a rule has matched something."""
        return self.repository.tracked(self.folder)


@dataclass(frozen=True)
class Inherited:
    """The rules for one folder of a source. They take absolute paths and, as in git, spare tracked files."""

    rules: Rules = Rules()  # noqa: RUF009
    tracked: _Tracked | None = None
    folder_ignored_by: Rule | None = None
    """Set in an ignored folder, which is entered only for its tracked files."""

    @classmethod
    def of_source(cls, root: str, repository: Repository) -> "Inherited":
        steps = [path for path in (*reversed(Path(root).parents), Path(root)) if path.is_relative_to(repository.top)]
        rules = _with_excludes(Rules(), repository)
        for folder in steps[:-1]:
            rules = _with_file(rules, str(folder / ".gitignore"), str(folder))
        return cls(_sparing_the_source(rules, root, list(map(str, steps[1:]))), _Tracked(repository, root))

    def within(self, nested: Repository) -> "Inherited":
        """For a submodule or another repository inside the source."""
        return Inherited(_with_excludes(self.rules, nested), _Tracked(nested, nested.top))

    def judge(self, path: str, *, is_folder: bool, is_included: bool) -> "Inherited | Rule":
        """Returns the rule that leaves a child out, or else the rules for what the child holds.

        `is_included` says that a `!` rule within the source names the child, which overrides the inherited rules.
        """
        rule = self.folder_ignored_by or (None if is_included else self.rules.deciding(path, is_folder=is_folder))
        if rule is None or not rule.ignores:
            return self
        return replace(self, folder_ignored_by=rule) if self.tracked and path in self.tracked.paths else rule


def _with_excludes(rules: Rules, repository: Repository) -> Rules:
    for file in repository.exclude_files():
        rules = _with_file(rules, file, repository.top)
    return rules


def _with_file(rules: Rules, file: str, folder: str) -> Rules:
    """Reads bytes as git does, since the file's encoding may not be the user's to choose."""
    if not os.path.isfile(file):
        return rules
    text = os.fsdecode(Path(file).read_bytes().removeprefix(codecs.BOM_UTF8))
    return rules.extended(text.replace("\r\n", "\n").split("\n"), os.path.join(folder, ""), file)


def _sparing_the_source(rules: Rules, root: str, folders: list[str]) -> Rules:
    """A source that is named is sent, so the rules that ignore it as a whole are set aside. All others hold.

    `folders` lead from below the repository's top down to the source.
    """

    def is_admitted(child: os.DirEntry[str]) -> bool:
        return not rules.verdict(child.path, is_folder=child.is_dir(follow_symlinks=False))

    if not folders:
        return rules
    covered = [f"{root}/{_ANY_NAME}"]
    if any(rules.verdict(folder, is_folder=True) for folder in folders):
        covered += folders
    else:
        # `data/*` ignores a source as a whole, unless `!` rules pick the files that belong to the repository.
        with os.scandir(root) as children:
            if any(is_admitted(child) and not child.name.startswith(_PLACEHOLDERS) for child in children):
                return rules
    kept = (one for one in rules.rules if not (one.ignores and any(one.names(path, True) for path in covered)))
    return Rules(tuple(kept))
