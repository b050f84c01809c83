"""A task's role in its stack: one combination of a matrix, or a member of a job group."""

from skyiac.record import Record


class Sweep(Record):
    name: str
    """The name of the task that has the matrix."""
    values: str
    max_parallel: int | None = None


class Membership(Record):
    group: str
    is_primary: bool = True
    delay_seconds: int = 0
    """How long a task that is not primary keeps running after the primary tasks have succeeded."""
    is_connected: bool = True
    """Whether the task can reach the group's other tasks by name."""
