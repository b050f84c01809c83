"""The id of the last job that this machine submitted for each task.

The ids are kept outside the state, so an id that the ledger lacks shows that the state was restored from a backup.
"""

from contextlib import suppress

from skyiac import folders
from skyiac.state.history import History
from skyiac.state.stack import StackState
from skyiac.state.store import FileStore


def note(stack: StackState, task: str, job_id: int) -> None:
    with suppress(OSError):  # The record is optional, since the nodes are asked before each job anyway.
        folders.ensure_home()
        FileStore(folders.home()).write(f"last-jobs/{stack.owner}/{task}", b"%d" % job_id)


def of_task(stack: StackState, task: str) -> int:
    text = FileStore(folders.home()).read(f"last-jobs/{stack.owner}/{task}") or b""
    return int(text) if text.isdigit() else 0


def by_task(stack: StackState) -> dict[str, int]:
    noted = FileStore(folders.home()).read_all(f"last-jobs/{stack.owner}")
    return {task: int(text) for task, text in noted.items() if text.isdigit()}


def has_jobs_since_destroy(stack: StackState, history: History) -> bool:
    """Whether the stack was started again after the `destroy` with which a restored ledger ends."""
    unknown = (task for task, job_id in by_task(stack).items() if job_id > history.last_job_id(task))
    noted_at = ((folders.home() / "last-jobs" / stack.owner / task).stat().st_mtime for task in unknown)
    return history.destroy is not None and max(noted_at, default=0) > history.destroy.at
