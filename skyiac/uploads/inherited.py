"""The ignore rules that an upload's source inherits from its git repository.

They come from files outside the source: the `.gitignore` of each parent folder, and git's exclude files.
"""

import codecs
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from skyiac.uploads.ignore import Rule, Rules
from skyiac.uploads.repository import Repository

_ANY_NAME = "a-name-that-only-a-wildcard-matches"
_PLACEHOLDERS = (".", "README")
"""The name prefixes of files that exist only to keep an otherwise ignored folder in a repository."""


@dataclass(frozen=True)
class _Tracked:
    repository: Repository
    folder: str

    @cached_property
    def paths(self) -> set[str]:
        """The tracked paths. They are listed lazily, so that git runs only once a rule has matched something."""
        return self.repository.tracked(self.folder)


@dataclass(frozen=True)
class Inherited:
    """The inherited rules for one folder of a source. They match absolute paths and, as in git, spare tracked files."""

    rules: Rules = Rules()  # noqa: RUF009
    tracked: _Tracked | None = None
    folder_ignored_by: Rule | None = None
    """The rule that ignores this folder, if any. The walk enters an ignored folder only for its tracked files."""

    @classmethod
    def of_source(cls, root: str, repository: Repository) -> "Inherited":
        ancestors = [
            path for path in (*reversed(Path(root).parents), Path(root)) if path.is_relative_to(repository.top)
        ]
        rules = _with_excludes(Rules(), repository)
        for folder in ancestors[:-1]:
            rules = _with_file(rules, str(folder / ".gitignore"), str(folder))
        return cls(_without_rules_for_source(rules, root, list(map(str, ancestors[1:]))), _Tracked(repository, root))

    def within(self, nested: Repository) -> "Inherited":
        """Returns the rules for a submodule, or another repository, inside the source."""
        return Inherited(_with_excludes(self.rules, nested), _Tracked(nested, nested.top))

    def for_child(self, path: str, *, is_folder: bool, is_included: bool) -> "Inherited | Rule":
        """Returns the rule that excludes the child at `path`, or else the rules for the child's contents.

        `is_included` means that a `!` rule within the source matches the child, which overrides the inherited rules.
        """
        rule = self.folder_ignored_by or (None if is_included else self.rules.last_match(path, is_folder=is_folder))
        if rule is None or not rule.ignores:
            return self
        return replace(self, folder_ignored_by=rule) if self.tracked and path in self.tracked.paths else rule


def _with_excludes(rules: Rules, repository: Repository) -> Rules:
    for file in repository.exclude_files():
        rules = _with_file(rules, file, repository.top)
    return rules


def _with_file(rules: Rules, file: str, folder: str) -> Rules:
    """Adds the rules of an ignore file. Like git it accepts any bytes, since the user may not control the encoding."""
    if not os.path.isfile(file):
        return rules
    text = os.fsdecode(Path(file).read_bytes().removeprefix(codecs.BOM_UTF8))
    return rules.extended(text.replace("\r\n", "\n").split("\n"), os.path.join(folder, ""), file)


def _without_rules_for_source(rules: Rules, root: str, folders: list[str]) -> Rules:
    """Drops the rules that would ignore the source as a whole, because a source that the task names must be sent.

    `folders` are the folders from just below the repository's top down to the source.
    """

    def is_included(child: os.DirEntry[str]) -> bool:
        return not rules.verdict(child.path, is_folder=child.is_dir(follow_symlinks=False))

    if not folders:
        return rules
    covered = [f"{root}/{_ANY_NAME}"]
    if any(rules.verdict(folder, is_folder=True) for folder in folders):
        covered += folders
    else:
        # `data/*` ignores a source as a whole, unless `!` rules pick the files that belong to the repository.
        with os.scandir(root) as children:
            if any(is_included(child) and not child.name.startswith(_PLACEHOLDERS) for child in children):
                return rules
    kept = (rule for rule in rules.rules if not (rule.ignores and any(rule.matches(path, True) for path in covered)))
    return Rules(tuple(kept))
