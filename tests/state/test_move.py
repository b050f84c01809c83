"""`state move` between folders. The lab has the other backends."""

from itertools import count

import pytest

import skyiac
from skyiac.commands.state import move_state
from skyiac.spec.project import find_project
from skyiac.state import move_marker
from skyiac.state.backend import Backend
from skyiac.state.entries import Approved
from skyiac.state.store import FileStore
from tests.state.contract import files_in, hold_the_lock, stack_in


@pytest.fixture
def source(machine):
    backend = Backend.of(find_project())
    backend.initialise()
    backend.passphrase()
    stack_in(backend).ledger.append(Approved(serial=1))
    with backend.store.new_folder(stack_in(backend).key("logs/t/1")) as folder:
        (folder / "run.log").write_text("output")
    with backend.store.new_folder(stack_in(backend).key("outputs/t/1-1-0-a")) as folder:
        (folder / ".only-a-whole-folder-has-this").write_text("saved")
    return backend


@pytest.fixture
def destination(machine):
    return Backend(machine.root / "new")


def contents(backend):
    return {key: data for key, data in files_in(backend.folder).items() if not key.endswith(("lock", "move.json"))}


def can_be_changed(backend):
    try:
        backend.check_not_moved(to_change=True)
    except skyiac.SkyiacError:
        return False
    return backend.store.read("skyiac/id") is not None


def test_the_source_stays_whole_but_points_to_the_copy(machine, source, destination):
    before = contents(source)
    assert "Add --yes" in machine.run("state", "move", destination, code=1).err
    machine.run("state", "move", destination, "--yes")
    assert contents(source) == contents(destination) == before
    assert destination.passphrase_file.stat().st_mode & 0o777 == 0o600
    machine.task(run="true")
    for command in (["status"], ["up", "t.yaml", "--yes"], ["state", "move", "third", "--yes"]):
        assert f"SKYIAC_STATE, to {destination}" in machine.run(*command, code=1).err


def test_a_repeat_never_undoes_later_work_and_the_way_back_is_open(source, destination, monkeypatch):
    move_state(str(destination), yes=True)
    stack_in(destination).ledger.append(Approved(serial=2))
    move_state(str(destination), yes=True)
    monkeypatch.setenv("SKYIAC_STATE", str(destination))
    move_state(str(source), yes=True)
    assert stack_in(source).ledger.read().serial == 2 and not can_be_changed(destination)


def test_after_a_crash_at_any_write_one_copy_at_most_is_in_use_and_a_repeat_finishes(source, destination, monkeypatch):
    class Crash(BaseException):
        pass

    def dying(method):
        def call(*arguments, **options):
            if next(writes) >= allowed:
                raise Crash
            return method(*arguments, **options)

        return call

    before, number = contents(source), 0
    while True:
        source.store.delete(move_marker.KEY)
        FileStore(destination.folder.parent).delete(destination.folder.name)
        writes, allowed = count(), number
        with monkeypatch.context() as patch:
            for name in ("write", "create", "delete", "new_folder"):
                patch.setattr(FileStore, name, dying(getattr(FileStore, name)))
            try:
                move_state(str(destination), yes=True)
                break
            except Crash:
                number += 1
        assert not can_be_changed(destination)
        move_state(str(destination), yes=True)
        assert contents(destination) == before and can_be_changed(destination) and not can_be_changed(source)
    assert number > 5


def test_a_copy_that_comes_out_wrong_leaves_the_source_in_use(source, destination, monkeypatch):
    write = FileStore.write
    monkeypatch.setattr(FileStore, "write", lambda self, key, data: write(self, key, b"?" if "ledger" in key else data))
    with pytest.raises(skyiac.SkyiacError, match="keeps differing"):
        move_state(str(destination), yes=True)
    assert can_be_changed(source) and not can_be_changed(destination)


@pytest.mark.parametrize("key", ["skyiac/id", ".pulumi/stacks/p/s.json"])
def test_a_destination_that_holds_another_state_is_refused(source, destination, key):
    destination.store.write(key, b"theirs")
    with pytest.raises(skyiac.SkyiacError, match="holds another state"):
        move_state(str(destination), yes=True)
    with pytest.raises(skyiac.SkyiacError, match="this very state"):
        move_state(str(source), yes=True)
    assert files_in(destination.folder) == {key: b"theirs"} and can_be_changed(source)


def test_a_move_waits_for_every_lock(machine, source, destination):
    hold_the_lock(machine)
    with pytest.raises(skyiac.SkyiacError, match=r"locked by .* for `up`"):
        move_state(str(destination), yes=True, lock_timeout=0)
    assert not destination.folder.exists() and can_be_changed(source)
