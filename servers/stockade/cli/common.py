"""What the commands share: finding the policy, and saying what went wrong."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import click

from stockade.calls.text import printable
from stockade.calls.tool import Denied, Failure, UnknownTool
from stockade.registry import installation
from stockade_policy.loading.load import from_arguments, load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.model import Document
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue
from stockade_sandbox.diagnose import SandboxError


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


def say(text: str = "", colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)


def confirm(question: str) -> bool:
    """Ask at the terminal. Ctrl-C aborts at once, even where asyncio would only cancel the task at its next await."""
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return click.confirm(question)
    finally:
        signal.signal(signal.SIGINT, usual)


def confirm_with_person() -> bool:
    try:
        return confirm("Go ahead?")
    except click.Abort:
        raise UserError("Nothing was done, since no answer came. --yes does not ask.") from None
