"""Validates a stack's `schedule`, and finds when it was last due."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import AfterValidator

_WORDS = {"daily": "0 0 * * *", "weekly": "0 0 * * MON", "monthly": "0 0 1 * *"}


def _checked(written: str) -> str:
    from cronsim import CronSim, CronSimError

    expression = _WORDS.get(written.strip().lower().removeprefix("@"), written)
    try:
        times = CronSim(expression, datetime(2000, 1, 1, tzinfo=UTC))
    except CronSimError as error:
        raise ValueError(
            f"is not a schedule ({error}). Write daily, weekly, monthly, or cron's five fields, as '30 2 * * MON-FRI'."
        ) from None
    if len(expression.split()) != 5 or len(times.minutes) * len(times.hours) > 1:
        raise ValueError("runs more than once a day, but its runs are told apart by date. Give one minute and hour.")
    return expression


Schedule = Annotated[str, AfterValidator(_checked)]


def last_due(schedule: str, now: datetime) -> str | None:
    """Returns the date, in UTC, on which the schedule last came due."""
    from cronsim import CronSim

    moment = next(CronSim(schedule, now.astimezone(UTC) + timedelta(seconds=1), reverse=True), None)
    return moment.date().isoformat() if moment else None
