"""What the commands share: finding the policy, and saying what went wrong."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from stockade.calls.text import printable
from stockade.calls.tool import Failure
from stockade.monitor.gate import UnknownTool
from stockade.registry import installation
from stockade_policy.loading.load import from_arguments, load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.model import Document
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue
from stockade_sandbox.diagnose import SandboxError

policy_option = click.option(
    "--policy",
    "policy_file",
    metavar="FILE",
    envvar="STOCKADE_POLICY",
    help="The policy, or set STOCKADE_POLICY.",
)


class Mistake(click.ClickException):
    exit_code = 2


@contextmanager
def mistakes() -> Iterator[None]:
    try:
        yield
    except BadValue as bad:
        raise Mistake(printable(f"{bad.problem}\n  {bad.mend}")) from None
    except (PolicyError, Failure, UnknownTool, SandboxError) as error:
        raise Mistake(printable(str(error))) from None


def load_policy(path: str | None, arguments: Document | None = None) -> Policy:
    """The file if there is one. If not, the arguments become a policy."""
    with mistakes():
        if path:
            return load(path, installation())
        return from_arguments(arguments or Document(1), installation())


def say(text: str = "", colour: str | None = None) -> None:
    click.secho(printable(text), fg=colour)
