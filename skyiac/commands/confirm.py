"""Nothing is changed without a yes."""

from skyiac.errors import SkyiacError
from skyiac.events import Confirm
from skyiac.plans.model import Plan


def require_consent(query: str, *, yes: bool, confirm: Confirm | None) -> None:
    if yes:
        return
    if confirm is None:
        raise SkyiacError("There is no terminal to ask, so nothing was changed. Add --yes to go ahead.")
    if not confirm(query):
        raise SkyiacError("Nothing was changed.")


def require_no_violations(plan: Plan) -> None:
    if plan.violations:
        raise SkyiacError("The plan breaks the stack's policy, so nothing was changed.")
