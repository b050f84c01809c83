"""The commands that stop and start nodes: stop, start and autostop."""

from typing import Annotated

import typer

from skyiac.cli import common
from skyiac.cli.common import IgnoredYes, StackReference, Yes
from skyiac.errors import SkyiacError

app = typer.Typer()


@app.command()
def stop(stack: StackReference, yes: Yes = False) -> None:
    """Stop nodes and keep their disks."""
    from skyiac.commands.power import stop

    with common.live_view() as view:
        stop(stack, yes=yes, confirm=common.terminal_prompt(), emit=view)


@app.command()
def start(stack: StackReference, yes: IgnoredYes = False) -> None:
    """Start stopped nodes, without running a job."""
    from skyiac.commands.power import start

    with common.live_view() as view:
        start(stack, emit=view)


@app.command()
def autostop(
    stack: StackReference,
    idle: Annotated[
        str | None, typer.Option("--idle-minutes", "-i", help="The idle time, such as 30 or 2h. By default, 5 minutes.")
    ] = None,
    down: Annotated[bool, typer.Option("--down", help="Delete the nodes instead of stopping them.")] = False,
    wait_for: Annotated[
        str, typer.Option(help="What counts as activity: jobs_and_ssh, jobs or none.")
    ] = "jobs_and_ssh",
    cancel: Annotated[bool, typer.Option("--cancel", help="Turn the timer off.")] = False,
    yes: IgnoredYes = False,
) -> None:
    """Have nodes stop or delete themselves once idle."""
    from skyiac.commands.power import autostop

    if cancel and (idle or down):
        raise SkyiacError("--cancel turns the timer off, so it cannot go with --idle-minutes or --down.")
    with common.live_view() as view:
        autostop(stack, None if cancel else idle or 5, down=down, wait_for=wait_for, emit=view)
