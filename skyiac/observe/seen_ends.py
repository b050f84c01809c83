"""The ends of jobs that a read-only command has seen, kept in this machine's cache until the ledger has them.

Without this, a job that `status` had shown as finished would count as lost if its node then vanished, and be run again.
"""

from contextlib import suppress
from dataclasses import replace

from skyiac import folders
from skyiac.names import digest
from skyiac.state.entries import JobEnded
from skyiac.state.history import END_FIELDS, Job
from skyiac.state.store import FileStore


def end_entry(job: Job) -> JobEnded:
    return JobEnded(task=job.task, job=job.id, **{name: getattr(job, name) for name in END_FIELDS})


def remember(job: Job) -> None:
    with suppress(OSError):
        if (cache := _cache()).read(_key(job)) is None:
            cache.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            cache.write(_key(job), end_entry(job).model_dump_json().encode())


def recall(job: Job) -> Job | None:
    """Returns the job as it was seen to end, or None."""
    with suppress(OSError, ValueError):
        if raw := _cache().read(_key(job)):
            entry = JobEnded.model_validate_json(raw)
            return replace(job, **{name: getattr(entry, name) for name in END_FIELDS})
    return None


def forget(job: Job) -> None:
    with suppress(OSError):
        _cache().delete(_key(job))


def _cache() -> FileStore:
    return FileStore(folders.cache() / "job-ends")


def _key(job: Job) -> str:
    """A job's id alone can repeat, in another stack or after a state has been restored."""
    return digest([job.task, job.id, job.created.head, job.created.at])[:32]
