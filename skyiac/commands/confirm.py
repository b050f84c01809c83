"""The checks that a command makes before it changes anything."""

from skyiac.errors import SkyiacError
from skyiac.events import Confirm
from skyiac.plans.model import Plan


def require_consent(question: str, *, yes: bool, confirm: Confirm | None) -> None:
    """Raises unless `yes` is set, or `confirm` answers the question with yes."""
    if yes:
        return
    if confirm is None:
        raise SkyiacError("There is no terminal to ask, so nothing was changed. Add --yes to go ahead.")
    if not confirm(question):
        raise SkyiacError("Nothing was changed.")


def require_no_violations(plan: Plan) -> None:
    if plan.violations:
        raise SkyiacError("The plan breaks the stack's policy, so nothing was changed.")
