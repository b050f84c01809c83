"""A long ledger is read from its snapshot, and means the same as when every entry is replayed."""

import json
import shutil

import pytest

from skyiac.state import entries
from skyiac.state.errors import UnreadableError
from skyiac.state.ledger import Ledger
from skyiac.state.ledger_snapshot import INTERVAL
from skyiac.state.store import FileStore


class CountingStore(FileStore):
    entries_read = 0

    def read(self, key):
        self.entries_read += key.startswith("ledger/")
        return super().read(key)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SKYIAC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("os.fsync", lambda _: None)
    return tmp_path / "state"


def opened(folder, store=None):
    return Ledger(store or FileStore(folder), str(folder), "ledger", "t", lambda: None)


def add_jobs(ledger, ids, status="SUCCEEDED"):
    facts = {"task": "t", "name": "", "task_id": "", "head": "n", "cluster": "n", "num_nodes": 1}
    for job in ids:
        ledger.append(entries.JobCreated(job=job, job_kind="run" if job == 2 else "exec", **facts))
        if job != 3:
            ledger.append(entries.JobEnded(task="t", job=job, status=status, started_at=1.0))


def test_a_reader_replays_only_the_tail_and_keeps_what_decisions_need(folder):
    add_jobs(writer := opened(folder), range(1, 651))
    history = (reader := opened(folder, store := CountingStore(folder))).read()
    assert store.entries_read < INTERVAL
    assert history.compacted() == writer.read().compacted()
    assert list(history.jobs["t"])[:4] == [1, 2, 3, 502] and history.jobs["t"][3].is_active
    assert (history.length, history.job_count, history.last_job_id("t")) == (1299, 650, 650)
    assert reader.read_whole() == writer.read()

    reader.append(entries.CancelRequested(task="t", job=7))  # for a job that the snapshot has left out
    assert opened(folder).read().length == 1300


def test_a_reader_of_a_ledger_with_no_snapshot_keeps_one_outside_the_state(folder):
    add_jobs(opened(folder), range(1, 301))
    (folder / "ledger-snapshot").unlink()
    before = sorted(folder.rglob("*"))
    first, second = opened(folder).read(), opened(folder, store := CountingStore(folder)).read()
    assert sorted(folder.rglob("*")) == before
    assert store.entries_read < 5 and second == first.compacted()


def test_a_snapshot_of_another_ledger_or_a_damaged_one_is_ignored(folder, tmp_path):
    add_jobs(opened(folder), range(1, 51))
    shutil.copytree(folder, backup := tmp_path / "backup")
    add_jobs(opened(folder), range(51, 151))
    snapshot = (folder / "ledger-snapshot").read_bytes()
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)
    add_jobs(opened(folder), range(51, 151), status="FAILED")
    own = (folder / "ledger-snapshot").read_bytes()
    for stored in (snapshot, own.replace(b"FAILED", b"SUCCEEDED"), own[:100]):
        (folder / "ledger-snapshot").write_bytes(stored)
        assert opened(folder).read().jobs["t"][90].status == "FAILED"


@pytest.mark.parametrize("content", [None, json.dumps({"kind": "from_the_future"})])
def test_a_bad_entry_after_the_snapshot_is_noticed_and_no_snapshot_hides_it(folder, content):
    add_jobs(opened(folder), range(1, 251))
    entry = folder / "ledger/00000450.json"
    entry.unlink() if content is None else entry.write_text(content)
    lenient = opened(folder)
    lenient.skip_unreadable()
    add_jobs(lenient, range(251, 500))
    with pytest.raises(UnreadableError, match="00000450"):
        opened(folder).read()
