"""The check that comes before every engine run. It compares the graph with the checkpoint, and starts no process."""

from collections.abc import Collection

from skyiac.errors import SkyiacError
from skyiac.graph import Graph, Key
from skyiac.names import first_few
from skyiac.state.checkpoint import Checkpoint
from skyiac.state.stack import StackState
from skyiac.targets.registry import target_of


def foreign_contents(stack: StackState, checkpoint: Checkpoint) -> tuple[str, ...]:
    """Returns the names of whatever skyiac did not make in the Pulumi stack of this name."""
    if checkpoint.foreign or checkpoint.resources:
        return checkpoint.foreign
    if checkpoint.exists:  # `pulumi stack init` leaves an empty checkpoint, which skyiac may use.
        return () if checkpoint.is_empty or stack.is_known else ("the record of another program's update",)
    return () if stack.is_known else stack.other_checkpoints()


def require_own(stack: StackState, checkpoint: Checkpoint | None = None) -> None:
    """Raises if the Pulumi stack holds anything that skyiac did not make, since an update would delete that."""
    checkpoint = checkpoint or stack.checkpoint()
    if not (parts := foreign_contents(stack, checkpoint)):
        return
    advice = "Give skyiac's stack another name: rename its file, or add --stack NAME."
    if checkpoint.resources:
        advice = (
            "Move those to another Pulumi stack with `pulumi state move`. "
            f"`skyiac destroy {stack.name}` still works, and deletes only what skyiac made."
        )
    raise SkyiacError(
        f"The Pulumi stack {'/'.join(stack.pulumi_names)} holds what skyiac did not make: {first_few(parts)}. "
        f"Nothing was changed. {advice}"
    )


def check_run(
    stack: StackState, checkpoint: Checkpoint, graph: Graph, settled: Collection[Key], may_go: Collection[Key]
) -> None:
    """Raises if bringing the stack to `graph` could delete or replace anything outside `may_go`.

    A run that only deletes can be aimed at skyiac's own resources, so it may go ahead beside foreign ones.
    """
    wanted = {(group, resource.key): resource for group, resources in graph.items() for resource in resources}
    if not checkpoint.resources or any(key not in settled for _, key in wanted):
        require_own(stack, checkpoint)
    unapproved = []
    for group, resources in checkpoint.resources.items():
        for old in (resource for resource in resources if resource.key not in may_go):
            if (new := wanted.get((group, old.key))) is None:
                unapproved.append(f"delete {old.name}")
            elif new.inputs != old.inputs and target_of(old.type).diff(old, new)[0]:
                unapproved.append(f"replace {old.name}")
    if unapproved:
        raise unapproved_steps_error(stack, unapproved)


def unapproved_steps_error(stack: StackState, steps: list[str]) -> SkyiacError:
    return SkyiacError(
        f"The engine would {first_few(steps)}, which the approved plan does not list, so it was not started. "
        f"`skyiac up {stack.name}` and `skyiac destroy {stack.name}` each show a new plan."
    )
