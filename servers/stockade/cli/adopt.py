"""`stockade adopt`: replace the reference servers in a client's configuration with ours."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from stockade.adopt import backups, clients, exclusive, hosts
from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.cli.adopt_entries import Run, adopt_entries
from stockade.cli.adopt_exclusive import close_side_door, ensure_policy
from stockade.cli.common import Mistake, mistakes, say


@contextmanager
def _step(heading: str, run: Run) -> Iterator[None]:
    say(one_line(heading))
    try:
        yield
    except (Failure, OSError) as error:
        say(f"  Left as it is: {error}.", "red")
        run.failed = True


def _heading(place: clients.Place) -> str:
    reader = ", ".join(filter(None, [place.client.name, f"on {place.host.name}" if place.host else ""]))
    return f"{place.path} ({reader})" if reader else str(place.path)


def _undo(places: list[clients.Place], settings: list[Path], run: Run) -> None:
    """`settings` are the files that `--exclusive` may have written."""
    headings = {place.path: _heading(place) for place in places}
    for path, last in backups.last([*headings, *settings]).items():
        if last or path in headings:
            with _step(headings.get(path, str(path)), run):
                for backup in last:
                    backups.undo(path, backup)
                say("  Restored. Restart the client." if last else "  Nothing to undo.")


def _conclude(run: Run, closed: list[clients.Client]) -> None:
    if not run.changed:
        mend = "No client was changed: mend what is named above, and run this again."
        say(mend if run.failed else "Nothing to change.")
        return
    say("\nRestart the client." if run.write else "\nNothing was written. Run this again with --write.")
    changed = clients.ALL if clients.UNKNOWN in run.changed else run.changed
    if still_open := [client for client in clients.ALL if client in changed and client not in closed]:
        say("A client's own shell and file tools do not pass through Stockade. Restrict them:")
        for client in still_open:
            say(f"  {client.name}: {client.own_tools}")


@click.command()
@click.argument("file", required=False, type=click.Path(exists=True, dir_okay=False))
@click.option("--write", is_flag=True, help="Make the change that is shown.")
@click.option(
    "--wrap", "others", is_flag=True, help="Also put each other stdio server in a sandbox, and pin its tools."
)
@click.option(
    "--exclusive",
    "alone",
    is_flag=True,
    help="Also serve this project, and turn the client's own shell and file tools off in it.",
)
@click.option("--undo", is_flag=True, help="Take the last change back.")
def adopt(file: str | None, write: bool, others: bool, alone: bool, undo: bool) -> None:
    """Replace the reference servers in FILE, or in each client's configuration that is found."""
    with mistakes():
        host = hosts.current()
    if file:
        place = clients.place_of(Path(os.path.abspath(file)))
        places, project = [place], place.project or Path.cwd()
        closable = [client for client in exclusive.PROGRAMS if client == place.client]
    else:
        places, project = clients.found(), Path.cwd()
        closable = exclusive.in_use(project)
    if not host and "WSL_DISTRO_NAME" in os.environ and hosts.HOME_VARIABLE not in os.environ:
        say(f"To include the clients of Windows, set {hosts.HOME_VARIABLE} to /mnt/c/Users/NAME.", "yellow")
    if alone and not closable:
        raise Mistake("--exclusive is for Claude Code, Codex and Gemini CLI. Name a configuration file of one of them.")
    if not places and not alone and not (undo and closable):
        raise Mistake("No client's configuration was found here or in your home directory. Name the file.")

    run = Run(write, others)
    if undo:
        _undo(places, [path for client in closable for path in exclusive.files_of(client, project)], run)
        sys.exit(1 if run.failed else 0)
    policy = ensure_policy(project, closable, write) if alone else None
    for place in places:
        with _step(_heading(place), run):
            adopt_entries(place, run)
    closed = closable if alone else []
    for client in closed:
        with _step(f"{client.name}, in {project}", run):
            close_side_door(client, project, policy, run)
    _conclude(run, closed)
    sys.exit(1 if run.failed else 0)
