"""Pulumi's own lock, which a killed engine leaves behind."""

import json
import logging
import os
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from skyiac.agent.node.waiting import backoff
from skyiac.engine.session import kill_session
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Progress
from skyiac.names import digest
from skyiac.scratch import is_in_use
from skyiac.state.stack import StackState

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _EngineLock:
    key: str
    pid: int | None
    host: str | None

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_known_alive(self) -> bool:
        return self.is_here and self.pid is not None and _is_engine(self.pid)

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}" if self.host else "an unknown process"


def wait_for_engine(stack: StackState, emit: Emit, timeout: float) -> None:
    """For the holder of skyiac's lock: waits for an engine that outlived its client, and clears a dead one's lock."""
    if _is_engine_alive(stack):
        _see_out(stack, emit, timeout)
    for lock in _locks(stack):
        if not lock.is_here:
            raise SkyiacError(
                f"Pulumi's own lock is held by {lock}, whose command has ended. An engine can outlive its command, so "
                f"make sure that this one has ended too. Then run `skyiac unlock {stack.name}`."
            )
        if lock.pid:
            kill_session(lock.pid, only=b"pulumi-resource-")
        _clear(stack, lock)
    for name in stack.store.names(_folder(stack)) if stack.backend.folder else ():
        if name.endswith(".tmp"):  # a lock that was never put in place, which Pulumi would heed all the same
            stack.store.delete(f"{_folder(stack)}/{name}")


def wait_for_orphan(stack: StackState, emit: Emit, timeout: float) -> None:
    """Before a plan is made, since an engine that outlived its client is still changing the stack."""
    if _is_engine_alive(stack) and stack.lock_holder() is None:
        _see_out(stack, emit, timeout)


def engine_label(stack: StackState) -> str:
    """For its scratch folder, which an engine holds from its very start. Its lock comes later."""
    return digest(stack.owner)[:8]


def _is_engine_alive(stack: StackState) -> bool:
    return is_in_use(engine_label(stack)) or any(lock.is_known_alive for lock in _locks(stack))


def _see_out(stack: StackState, emit: Emit, timeout: float) -> None:
    deadline, delays = time.monotonic() + timeout, backoff()
    emit(Progress("Waiting for the engine of an earlier run to finish"))
    while _is_engine_alive(stack):
        if time.monotonic() > deadline:
            raise _still_at_work(stack)
        time.sleep(next(delays))


def clear_engine_locks(stack: StackState) -> list[str]:
    """For the holder of skyiac's lock: clears even those of other machines, and returns whose they were."""
    if _is_engine_alive(stack):
        raise _still_at_work(stack)
    locks = _locks(stack)
    for lock in locks:
        _clear(stack, lock)
    return list(map(str, locks))


def _folder(stack: StackState) -> str:
    return "/".join([".pulumi/locks/organization", *stack.pulumi_names])


def _locks(stack: StackState) -> list[_EngineLock]:
    prefix, locks = _folder(stack), []
    for key in (f"{prefix}/{name}" for name in stack.store.names(prefix) if name.endswith(".json")):
        if (raw := stack.store.read(key)) is not None:
            try:
                holder = json.loads(raw)
                locks.append(_EngineLock(key, int(holder["pid"]), holder["hostname"]))
            except (ValueError, LookupError, TypeError):
                locks.append(_EngineLock(key, None, None))
    return locks


def _clear(stack: StackState, lock: _EngineLock) -> None:
    _log.debug("Clearing the engine lock of %s", lock)
    stack.store.delete(lock.key)
    stack.store.delete(f"{lock.key}.attrs")


def _still_at_work(stack: StackState) -> SkyiacError:
    which = "".join(f" (process {lock.pid})" for lock in _locks(stack) if lock.is_known_alive)
    return SkyiacError(f"An engine{which} is still at work on this stack. Try again.")


def _is_engine(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    with suppress(OSError):  # a zombie has no command line, and after a reboot the id is another program's
        return b"pulumi" in Path(f"/proc/{pid}/cmdline").read_bytes()
    return True
