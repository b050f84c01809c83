"""The id of the last job that this machine gave each task. It is kept outside the state, so it shows a restored one."""

from contextlib import suppress

from skyiac import folders
from skyiac.state.stack import StackState
from skyiac.state.store import FileStore


def note(stack: StackState, task: str, job_id: int) -> None:
    with suppress(OSError):  # the nodes are asked before each job in any case
        folders.home().mkdir(mode=0o700, parents=True, exist_ok=True)
        FileStore(folders.home()).write(f"last-jobs/{stack.owner}/{task}", b"%d" % job_id)


def by_task(stack: StackState) -> dict[str, int]:
    noted = FileStore(folders.home()).read_all(f"last-jobs/{stack.owner}")
    return {task: int(text) for task, text in noted.items() if text.isdigit()}
