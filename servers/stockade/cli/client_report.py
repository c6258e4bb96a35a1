"""What `stockade doctor` and `adopt --exclusive` say of whether a client's own tools are off."""

from pathlib import Path

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.cli.common import UserError, load_policy, say
from stockade.setup.adopt import exclusive
from stockade.setup.adopt.clients import Client
from stockade_policy.policy import Policy


def say_whether_closed(client: Client, project: Path, folder: Path, policy: Policy | None, good: str, bad: str) -> bool:
    """`good` and `bad` begin the line."""
    closed = f"{client.name}'s own shell and file tools are off when it starts in {folder}"
    if why := exclusive.why_not_closed(client, folder, policy):
        say(bad + one_line(f"{why}."), "yellow")
    elif fault := exclusive.why_not_served(client, project, folder, policy):
        say(bad + one_line(f"{closed}, but {fault}."), "yellow")
    else:
        say(good + one_line(f"{closed}."), "green")
    return not why


def say_what_is_open(client: Client, project: Path, folder: Path, policy: Policy | None, indent: str) -> None:
    for what in exclusive.still_open(client, project, folder, policy):
        say(f"{indent}Stays open: {one_line(what)}.", "yellow")


def _report(client: Client, project: Path, policy: Policy | None) -> None:
    folder = Path.cwd()
    if say_whether_closed(client, project, folder, policy, "ok      ", "warning "):
        say_what_is_open(client, project, folder, policy, " " * 8)


def report_clients(given: Policy) -> None:
    """The project's own policy counts, since that is the one that `--exclusive` has the clients serve."""
    project = exclusive.project_around(Path.cwd())
    policy = given if given.sources else None
    try:
        if (path := exclusive.policy_path(project)).exists():
            policy = load_policy(str(path))
        found = exclusive.in_use(project, Path.cwd())
    except (UserError, Failure, OSError) as error:
        say(f"warning The clients were not checked: {error}", "yellow")
        return
    for client in found:
        try:
            _report(client, project, policy)
        except (Failure, OSError) as error:
            say(f"warning {client.name}: {error}.", "yellow")
