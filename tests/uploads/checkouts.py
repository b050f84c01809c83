"""Git checkouts, and what a scan makes of them."""

import subprocess

from skyiac.agent.node.paths import short_path
from skyiac.spec.tree import Findings, YamlNode
from skyiac.uploads.scan import Scanner


def git(folder, *arguments):
    settings = ["user.name=test", "user.email=test@example.com", "protocol.file.allow=always"]
    argv = ["git", *(word for setting in settings for word in ("-c", setting)), *map(str, arguments)]
    return subprocess.run(argv, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def commit_all(folder, *init_flags):
    git(folder, "init", "--quiet", "--initial-branch=main", *init_flags)
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message=change")
    return git(folder, "rev-parse", "HEAD")


def scanned(base, **task):
    """The manifest and the warnings."""
    findings = Findings()
    manifest = Scanner(base, base, (), findings).scan(YamlNode.of(task, "t.yaml"))
    findings.raise_errors()
    return manifest, " ".join(map(str, findings.warnings))


def sent(base, **task):
    return [short_path(entry.path) for entry in scanned(base, **task)[0].own_entries if entry.kind != "folder"]
