"""Takes a stack's lock. Every function that changes nodes or submits a job asks for the result as its proof."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from skyiac.engine.stale_lock import wait_for_engine
from skyiac.errors import SkyiacError
from skyiac.events import Emit, Event, Progress, ResourceProgress, Warned
from skyiac.lifecycle.snapshot import StackSnapshot
from skyiac.reconciler.record import refresh
from skyiac.scratch import remove_abandoned
from skyiac.state import LOCK_TIMEOUT_SECONDS
from skyiac.state.provision_log import ProvisionLog
from skyiac.state.stack import StackState


class LockedStack:
    def __init__(self, stack: StackState, emit: Emit, log: ProvisionLog) -> None:
        self.stack, self.log = stack, log
        self.emit_unlogged = emit
        self.without_work: set[str] = set()
        """The tasks whose nodes have been requested under this lock, and have no job or timer yet."""

    def emit(self, event: Event) -> None:
        """Also keeps the event for `logs --provision`."""
        if isinstance(event, ResourceProgress):
            self.log.add(event.step.task, event.message)
        elif isinstance(event, Progress):
            self.log.add(event.task, event.message)
        elif isinstance(event, Warned):
            self.log.add(None, f"warning: {event.message}")
        self.emit_unlogged(event)

    def progress_of(self, task: str) -> Callable[[str], None]:
        return lambda message: self.emit(Progress(message, task))

    def refresh(self) -> StackSnapshot:
        self.stack.store.check_locks()
        return refresh(self.stack, has_lock=True)


@contextmanager
def lock_stack(
    stack: StackState, purpose: str, emit: Emit, timeout: float = LOCK_TIMEOUT_SECONDS
) -> Iterator[LockedStack]:
    with stack.lock(purpose, lambda message: emit(Progress(message)), timeout), ProvisionLog(stack) as log:
        wait_for_engine(stack, emit, timeout)
        remove_abandoned()
        try:
            yield LockedStack(stack, emit, log)
        except SkyiacError as error:
            with suppress(SkyiacError):  # the state itself may be what has failed
                log.add(None, f"{purpose} failed: {error}")
            raise
