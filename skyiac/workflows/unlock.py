"""Clears the locks that a dead command has left."""

from contextlib import ExitStack

from skyiac.engine.guard import require_own
from skyiac.engine.stale_lock import clear_engine_locks
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Progress, ignore
from skyiac.state.stack import LockedError
from skyiac.workflows.lookup import Reference, find_stack


def unlock(target: Reference, *, stack: str | None = None, emit: Emit = ignore) -> None:
    """It refuses while the holder is known to be alive."""
    state = find_stack(target, stack)
    if not state.checkpoint().resources:
        require_own(state)  # its lock is another program's too
    with ExitStack() as holding:
        try:
            # Taking the lock is what ends a dead holder's claim, and it keeps a new engine from starting meanwhile.
            holding.enter_context(state.lock("unlock", lambda _: None, timeout=0))
        except LockedError as error:
            raise SkyiacError(
                f"Stack {state.name} is locked by {error.holder}, which is alive, so nothing was changed. Wait for it, "
                "or end that process. The lock of one that has died is free within a minute."
            ) from None
        for holder in clear_engine_locks(state):
            emit(Progress(f"Cleared Pulumi's own lock, left by {holder}."))
    emit(Progress(f"Stack {state.name} is not locked."))
