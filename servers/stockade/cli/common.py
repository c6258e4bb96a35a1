"""What the commands share: finding the policy, and saying what went wrong."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta

import click

from stockade.calls.text import printable
from stockade.calls.tool import Denied, Failure
from stockade.monitor.gate import UnknownTool
from stockade.registry import installation
from stockade_policy.loading.load import from_arguments, load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.model import Document
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue
from stockade_sandbox.diagnose import SandboxError

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_AGO = re.compile(r"(\d+) ?([smhdw]|(?:sec|second|min|minute|hour|day|week)s?)(?: ago)?")

policy_option = click.option(
    "--policy",
    "policy_file",
    metavar="FILE",
    envvar="STOCKADE_POLICY",
    help="The policy, or set STOCKADE_POLICY.",
)


class UserError(click.ClickException):
    """An error that the person can correct. Click prints it without a traceback."""

    exit_code = 2


@contextmanager
def as_user_errors() -> Iterator[None]:
    """Turn each expected error into a `UserError`."""
    try:
        yield
    except BadValue as bad:
        raise UserError(printable(f"{bad.problem}\n  {bad.fix}")) from None
    except (PolicyError, Denied, Failure, UnknownTool, SandboxError) as error:
        raise UserError(printable(str(error))) from None


def load_policy(path: str | None, arguments: Document | None = None) -> Policy:
    """Load the policy at `path`. With no path, make a policy from the command line's `arguments`."""
    with as_user_errors():
        if path:
            return load(path, installation())
        return from_arguments(arguments or Document(1), installation())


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


def say(text: str = "", colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)


def confirm_with_person() -> bool:
    try:
        return click.confirm("Go ahead?")
    except click.Abort:
        raise UserError("Nothing was done, since no answer came. --yes does not ask.") from None
