"""Makes a stack with an unreadable ledger or approval usable for `destroy`. It changes and deletes no stored object."""

from skyiac.state.approval import Approval
from skyiac.state.entries import Approved, DestroyRequested, DisksUsed
from skyiac.state.errors import UnreadableError
from skyiac.state.stack import StackState


def why_unreadable(stack: StackState) -> UnreadableError | None:
    try:
        stack.approval()
    except UnreadableError as error:
        return error
    return None


def as_if_salvaged(stack: StackState) -> StackState:
    """A view of the stack without what cannot be read, from which a destroy can be planned. It must not be written."""
    if why_unreadable(stack) is None:
        return stack
    view, approval = _lenient(stack)
    if approval:
        view.assume(approval)
    return view


def salvage(stack: StackState) -> None:
    """For the holder of the lock. The stack is readable afterwards, and marked as being destroyed.

    It becomes readable only with the last write, so nobody acts on a partial history before the mark is there.
    """
    view, approval = _lenient(stack)
    # The entry that said that a disk holds data may be among the unreadable ones.
    stored = (one for name, resources in view.checkpoint().resources.items() if name.is_data for one in resources)
    view.ledger.append(DisksUsed(disks=tuple(f"{one.id} {one.created}" for one in stored)))
    if approval:
        view.ledger.append(Approved(serial=approval.serial))
    view.ledger.append(DestroyRequested())
    if approval:
        view.store_approval(approval)
    view.ledger.record_skipping()
    stack.ledger.read()


def _lenient(stack: StackState) -> tuple[StackState, Approval | None]:
    """A view that skips unreadable entries, and the approval that it needs if the latest cannot be used."""
    view = StackState(stack.project, stack.name, stack.backend)
    view.ledger.skip_unreadable()
    history, serials = view.ledger.read(), view.approval_serials()
    if history.approved and history.approved.serial >= max(serials, default=0) and not why_unreadable(view):
        return view, None
    record = view.folder_record()
    source, base = (record.source, record.base) if record else ("", ".")
    last = view.last_readable_approval() or Approval(serial=0, source=source, base=base, own_name=view.name, tasks=())
    return view, last.model_copy(update={"serial": max([history.serial, *serials]) + 1})
