"""Git's ignore rules hold from the repository's root, though a source that is named is sent."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.uploads.checkouts import commit_all, git, scanned, sent
from tests.uploads.test_ignore import FILES, PATTERNS


@settings(max_examples=40)
@given(
    st.dictionaries(
        st.sampled_from(["global", ".git/info/exclude", ".gitignore", "a/.gitignore", "a/b/.gitignore"]),
        st.lists(PATTERNS, max_size=3),
        min_size=2,
    )
)
def test_a_folder_of_a_checkout_uploads_what_git_would_add(machine, ignore_files):
    with tempfile.TemporaryDirectory(dir=machine.scratch) as scratch:
        top = Path(scratch)
        git(top, "init", "--quiet", "--template=")
        (top / ".git/config").write_text("[core]\nexcludesFile = global")
        for name in (*FILES, *ignore_files):
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text("\n".join(ignore_files.get(name, ())))
        listed = git(top / "a", "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
        assume("y" in listed and not any("!" in line for line in ignore_files.get("a/.gitignore", ())))
        assert sent(top, workdir="a") == sorted(listed)


@pytest.mark.parametrize("rules", [".gitignore", "app/.gitignore", ".git/info/exclude", "../home/.config/git/ignore"])
def test_each_kind_of_ignore_file_holds_for_the_workdir_and_for_mounts(machine, rules):
    for name in ("train.py", "forced.env"):
        machine.write(f"app/src/{name}")
    commit_all(machine.cwd)
    machine.write("app/src/key.env")
    machine.write(rules).write_bytes(b"\xef\xbb\xbf*.env\r\n# caf\xe9\r\n")
    assert sent(machine.cwd, workdir="app/src") == ["forced.env", "train.py"]
    manifest, warnings = scanned(machine.cwd, file_mounts={"/code": "app/src", "/key": "app/src/key.env"})
    assert [entry.path for entry in manifest.entries] == ["/code", "/code/forced.env", "/code/train.py", "/key"]
    assert "leaves out 1 path (key.env) that the repository ignores" in warnings
    assert [(machine.cwd / "app/src" / file).resolve() for file in manifest.uploads[0].ignore_files] == [
        (machine.cwd / rules).resolve()
    ]
    machine.write("app/src/.skyignore")
    assert "key.env" in sent(machine.cwd, workdir="app/src")


@pytest.mark.parametrize("rule", ["data/", "/big", "big/data/*\n!.gitkeep", "big/data/**", "*"])
def test_an_ignored_source_that_is_named_is_sent_but_for_what_other_rules_ignore(machine, rule):
    for name in (".env", ".gitkeep", "rows.csv", "data/part.csv"):
        machine.write(f"big/data/{name}")
    machine.write(".gitignore", f".env\n{rule}")
    git(machine.cwd, "init", "--quiet")
    assert sent(machine.cwd, workdir="big/data") == [".gitkeep", "data/part.csv", "rows.csv"]


def test_rules_that_ignore_all_but_some_files_hold(machine):
    for name in ("src/train.py", "src/token.txt"):
        machine.write(name)
    machine.write(".gitignore", "*\n!*/\n!*.py")
    git(machine.cwd, "init", "--quiet")
    assert sent(machine.cwd, workdir="src") == ["train.py"]


def test_worktrees_and_submodules_have_their_own_rules_and_tracked_files(machine):
    library, tree = machine.write("../library/kept.bin").parent, machine.root / "tree"
    commit_all(library)
    machine.write("src/build/tracked")
    commit_all(machine.cwd)
    git(machine.cwd, "submodule", "add", library, "src/library")
    machine.write(".gitignore", "build/\n*.bin")
    commit_all(machine.cwd)
    machine.write(".git/modules/src/library/info/exclude", "private")
    for name in ("library/private", "library/new.bin", "library/new.py", "build/output"):
        machine.write(f"src/{name}")
    assert sent(machine.cwd, workdir="src") == ["build/tracked", "library/kept.bin", "library/new.py"]
    assert sent(machine.cwd, workdir="src/library") == ["kept.bin", "new.bin", "new.py"]
    git(machine.cwd, "worktree", "add", tree)
    machine.write(".git/info/exclude", "private")
    machine.write(tree / "private")
    assert sent(tree, workdir=".") == [".gitignore", ".gitmodules"]


def test_a_scan_runs_nothing_that_the_repository_names_and_needs_no_git(machine, monkeypatch):
    machine.write("src/train.py")
    machine.write(".gitignore", ".env")
    commit_all(machine.cwd)
    machine.write("src/.env")
    program = machine.write("git", f"#!/bin/sh\ntouch {machine.marks}/ran", 0o755)
    for setting in ("core.fsmonitor", "core.pager", "core.sshCommand"):
        git(machine.root, "config", "--file", machine.cwd / ".git/config", setting, program)
    monkeypatch.setenv("PATH", f".:{machine.env['PATH']}")
    assert scanned(machine.cwd, workdir="src")[0].commits
    monkeypatch.setenv("PATH", ".")
    assert sent(machine.cwd, workdir="src") == ["train.py"]
    assert list(machine.marks.iterdir()) == []
