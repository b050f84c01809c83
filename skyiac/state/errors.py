"""The ways in which a state fails."""

from skyiac.errors import SkyiacError


class StateError(SkyiacError):
    """The state could not be reached or read. This says nothing about what it holds."""


class UnwritableError(StateError, OSError):
    """An OSError, as a folder would raise, so that a write that is optional is passed over in the same way."""


class LockLostError(SkyiacError):
    def __init__(self) -> None:
        super().__init__(
            "The lock on the stack was lost: the connection to the state broke, or someone took the lock away. So this "
            "command has stopped writing. Run it again, and it will go on from what is recorded."
        )


class UnreadableError(SkyiacError):
    """One of skyiac's own objects is missing or damaged, or was written by a newer release."""

    def __init__(self, cause: str, *, is_newer: bool = False, stack: str | None = None) -> None:
        advice = "Upgrade" if is_newer else "Restore it from a backup"
        way_out = f" `skyiac destroy {stack}` works without it, and frees the stack's name." if stack else ""
        super().__init__(f"{cause}. {advice}; nothing was changed.{way_out}")
        self.cause, self.is_newer = cause, is_newer

    def of_stack(self, stack: str) -> "UnreadableError":
        """The same error for an object that `destroy` can do without."""
        return UnreadableError(self.cause, is_newer=self.is_newer, stack=stack)


def damaged(key: str, kind: type[SkyiacError] = SkyiacError) -> SkyiacError:
    return kind(f"{key} in the state is damaged. Restore it from a backup; nothing was changed.")
