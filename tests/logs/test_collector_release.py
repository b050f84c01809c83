"""Fetching the collector, from a folder that stands in for its releases."""

import hashlib
import os
import subprocess
import tarfile

import pytest

from skyiac.agent.logs import collector as release
from skyiac.agent.protocol.wire import AgentError


@pytest.fixture
def archive(tmp_path, monkeypatch):
    path = tmp_path / f"v{release.VERSION}/otelcol-contrib_{release.VERSION}_{release.this_platform()}.tar.gz"
    path.parent.mkdir()
    (tmp_path / "content").write_text("#!/bin/sh\necho collecting\n")
    with tarfile.open(path, "w:gz") as packed:
        for name in ("README.md", "otelcol-contrib"):
            packed.add(tmp_path / "content", name)
    monkeypatch.setattr(release, "RELEASES", tmp_path.as_uri())
    return path


def test_it_is_fetched_once(archive, tmp_path, monkeypatch):
    monkeypatch.setitem(release.SHA256, release.this_platform(), hashlib.sha256(archive.read_bytes()).hexdigest())
    program = release.ensure(str(tmp_path / "node"))
    assert subprocess.check_output([program]) == b"collecting\n"
    archive.unlink()
    assert release.ensure(str(tmp_path / "node")) == program


def test_another_file_is_never_unpacked(archive, tmp_path):
    with pytest.raises(AgentError, match="does not have the pinned SHA-256"):
        release.ensure(str(tmp_path / "node"))
    assert [name for name in os.listdir(tmp_path / "node") if not name.endswith(".lock")] == []


def test_a_node_that_cannot_fetch_it_is_told_what_to_do(archive, tmp_path):
    archive.unlink()
    with pytest.raises(AgentError, match=r"could not be fetched.*config\.logs\.collector"):
        release.ensure(str(tmp_path / "node"))
