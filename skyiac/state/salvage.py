"""Lets `destroy` work on a stack whose ledger or approval is unreadable. No entry or approval is changed or deleted."""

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


def salvaged_view(stack: StackState) -> StackState:
    """Returns a view of the stack that omits what is unreadable, for planning a destroy. Never write to the view."""
    if why_unreadable(stack) is None:
        return stack
    view, approval = _lenient_view(stack)
    if approval:
        view.assume(approval)
    return view


def salvage(stack: StackState) -> None:
    """Makes the stack readable, and marks it as being destroyed. The caller must hold the lock.

    Only the last write makes the stack readable, so nobody acts on a partial history before the mark is there.
    """
    view, approval = _lenient_view(stack)
    # Every disk is marked as used, since the entry that said so may be among the unreadable ones.
    stored = (
        resource for name, resources in view.checkpoint().resources.items() if name.is_data for resource in resources
    )
    view.ledger.append(DisksUsed(disks=tuple(f"{resource.id} {resource.created}" for resource in stored)))
    if approval:
        view.ledger.append(Approved(serial=approval.serial))
    view.ledger.append(DestroyRequested())
    if approval:
        view.store_approval(approval)
    view.ledger.record_skipping()
    stack.ledger.read()


def _lenient_view(stack: StackState) -> tuple[StackState, Approval | None]:
    """Returns a view that skips unreadable entries, and a substitute approval if the latest one cannot be used."""
    view = StackState(stack.project, stack.name, stack.backend)
    view.ledger.skip_unreadable()
    history, serials = view.ledger.read(), view.approval_serials()
    if history.approved and history.approved.serial >= max(serials, default=0) and not why_unreadable(view):
        return view, None
    record = view.folder_record()
    source, base = (record.source, record.base) if record else ("", ".")
    last = view.last_readable_approval() or Approval(serial=0, source=source, base=base, own_name=view.name, tasks=())
    return view, last.model_copy(update={"serial": max([history.serial, *serials]) + 1})
