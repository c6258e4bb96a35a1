"""What `stockade doctor` says of the clients, for one that starts in the working directory."""

from pathlib import Path

from stockade.calls.tool import Failure
from stockade.cli.adopt_exclusive import say_what_is_open, say_whether_closed
from stockade.cli.common import UserError, load_policy, say
from stockade.setup.adopt import exclusive
from stockade.setup.adopt.clients import Client
from stockade_policy.policy import Policy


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
