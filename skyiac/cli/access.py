"""The commands that reach a node: cp, ssh, ssh-config and port-forward."""

import re
import signal
import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from skyiac.cli import common
from skyiac.cli.common import Rank, TaskReference
from skyiac.errors import SkyiacError

app = typer.Typer()


@app.command()
def cp(
    source: Annotated[str, typer.Argument(help="A local path, or STACK[/TASK]:PATH.")],
    destination: Annotated[str, typer.Argument(help="Where to copy to. On a node, paths start in ~/sky_workdir.")],
    rank: Rank = 0,
    job: Annotated[int | None, typer.Option(metavar="ID", help="Copy from this job's saved output.")] = None,
) -> None:
    """Copy files or folders to or from a node, or from saved output once the nodes have gone."""
    from skyiac.commands.access import cp
    from skyiac.names import counted, size

    with common.live_view() as view:
        files, byte_count = cp(source, destination, rank=rank, job=job, emit=view)
    print(f"Copied {counted(files, 'file')} ({size(byte_count)}).", file=sys.stderr)


@app.command()
def ssh(
    task: TaskReference,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND...]", help="A single argument runs as a shell script.")
    ] = None,
    rank: Rank = 0,
    stdio: Annotated[bool, typer.Option("--stdio", help="Serve as OpenSSH's ProxyCommand; see ssh-config.")] = False,
) -> None:
    """Open a shell on a node, or run one command there."""
    import shlex

    from skyiac.commands.access import ssh
    from skyiac.commands.editors import serve_ssh

    if stdio:
        raise typer.Exit(serve_ssh(task, rank=rank))
    # Ctrl-C belongs to the shell on the node.
    signal.signal(signal.SIGINT, lambda *_: None)
    command = words[0] if words and len(words) == 1 else shlex.join(words or ())
    with common.live_view() as view:
        code = ssh(task, command, rank=rank, emit=view)
    raise typer.Exit(code)


@app.command()
def ssh_config(task: TaskReference, rank: Rank = 0) -> None:
    """Print an entry for ~/.ssh/config, for editors and scp."""
    from skyiac.commands.editors import ssh_config

    print(ssh_config(task, rank=rank), end="")


@app.command()
def port_forward(
    task: TaskReference,
    ports: Annotated[list[str], typer.Argument(metavar="[LOCAL:]REMOTE...", help="A LOCAL of 0 picks a free port.")],
    rank: Rank = 0,
) -> None:
    """Reach a node's ports from this machine, until Ctrl-C."""
    from skyiac.commands.access import port_forward

    pairs = list(map(_port_pair, ports))
    with (
        common.live_view() as view,
        port_forward(task, pairs, rank=rank, emit=view) as listening,
        suppress(KeyboardInterrupt),
    ):
        for local, (_, remote) in zip(listening, pairs, strict=True):
            print(f"Forwarding 127.0.0.1:{local} -> {task}:{remote}", flush=True)
        while True:
            time.sleep(1)


def _port_pair(argument: str) -> tuple[int, int]:
    match = re.fullmatch(r"(?:(\d{1,5}):)?(\d{1,5})", argument, re.ASCII)
    if not match or int(match[1] or 0) > 65535 or not 1 <= int(match[2]) <= 65535:
        raise SkyiacError(f"'{argument}' is not a port. Write 8888, or 9000:8888 to use 9000 on this machine.")
    return int(match[1] or match[2]), int(match[2])
