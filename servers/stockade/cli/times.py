"""The times that options take."""

import re
from datetime import UTC, date, datetime, time, timedelta

import click

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_AGO = re.compile(r"(\d+) ?([smhdw]|(?:sec|second|min|minute|hour|day|week)s?)(?: ago)?")


def parse_time(context: object, parameter: object, text: str | None) -> datetime | None:
    """Parse an option such as `2h`, `yesterday` or an ISO time. This is a click callback."""
    try:
        words = (text or "").strip().lower()
        if words in _DAYS_AGO:
            return datetime.combine(date.today() - timedelta(days=_DAYS_AGO[words]), time()).astimezone()
        if found := _AGO.fullmatch(words):
            return datetime.now(UTC) - timedelta(**{_UNITS[found[2][0]]: int(found[1])})
        return datetime.fromisoformat(text).astimezone() if text else None
    except (ValueError, OverflowError):
        raise click.BadParameter("write it like 30m, 2h, 7d, yesterday or 2026-03-01T10:00") from None
