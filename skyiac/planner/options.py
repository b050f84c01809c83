"""What `plan` and `up` can be told, beside their target."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from skyiac.planning.decide import RunOptions
from skyiac.spec.overrides import Overrides


@dataclass(frozen=True, kw_only=True)
class PlanOptions(RunOptions):
    stack: str | None = None
    """The stack's name, instead of the one that the file gives."""
    overrides: Overrides = field(default_factory=Overrides)
    upgrade: bool = False
    """Place every task anew, instead of reusing its stored graph."""
    run_key: str | None = None
    """Part of every fingerprint: a date here makes a job run once a day."""
    targets: Sequence[str] = ()
    """Only these tasks, with those that they come after. The others stay as they are."""

    def flags(self) -> tuple[str, ...]:
        """Those that a later plan must repeat to find no change."""
        return (*self.overrides.flags(), *[f"--run-key {self.run_key}"] * bool(self.run_key), *["--down"] * self.down)
