"""`stockade adopt`: replace the reference servers in a client's configuration with ours."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.cli.adopt_entries import Run, adopt_entries
from stockade.cli.adopt_exclusive import close_side_door, ensure_policy, keep_out_of_git
from stockade.cli.client_report import say_what_is_open, say_whether_closed
from stockade.cli.common import UserError, as_user_errors, say
from stockade.guards.git_directories import top_of
from stockade.setup.adopt import backups, clients, exclusive, hosts, out_of_git, records, renames
from stockade_policy.policy import Policy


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


def _undo(places: list[clients.Place], settings: list[Path], project: Path, run: Run) -> None:
    """`settings` are the files that `--exclusive` may have written."""
    headings = {place.path: _heading(place) for place in places}
    for path, last in backups.last([*headings, *settings], project).items():
        if last or path in headings:
            with _step(headings.get(path, str(path)), run):
                for backup in last:
                    backups.undo(path, backup)
                say("  Restored. Restart the client." if last else "  Nothing to undo.")


def _say_what_is_left(closable: list[clients.Client], project: Path, folder: Path, run: Run) -> None:
    """A copy of a project has the settings of `--exclusive`, but none of the backups."""
    if any(record.project == str(project) for _, record in records.every()):
        say("An earlier `--exclusive` still holds in this project. Run this again to take it back too.", "yellow")
        return
    for client in closable:
        with suppress(Failure):  # a file that cannot be read has no setting to name
            for start in dict.fromkeys((project, folder)):
                for path, what in exclusive.left_in(client, start):
                    say(one_line(f"No backup covers this, so remove it by hand from {path}: {what}."), "yellow")
                    run.failed = True


def _close(closable: list[clients.Client], project: Path, folder: Path, policy: Policy | None, run: Run) -> None:
    paths = []
    for client in closable:
        host = hosts.holding(project)
        with _step(f"{client.name}, in {project}{f', on {host.name}' if host else ''}", run):
            starts = exclusive.folders_to_close(client, project, folder)
            # The last one's settings are those that the client reads in `folder`.
            ruled_by = {project: project, starts[-1]: folder}
            rules = {
                start: exclusive.carried_over(client, project, ruled_by[start], policy) if policy else []
                for start in starts
            }
            for start in rules:
                paths += close_side_door(client, project, start, rules[start], run)
            if run.write:
                say_whether_closed(client, project, folder, policy, "  ", "  ")
            say_what_is_open(client, project, folder, policy, "  ")
    if paths and not run.in_git and top_of(str(folder)):
        with _step(f"Git is to ignore these files, unless you give {out_of_git.IN_GIT}", run):
            keep_out_of_git(project, paths, run)


def _conclude(run: Run, closed: list[clients.Client]) -> None:
    if not run.changed and not run.excluded:
        fix = "No client was changed: mend what is named above, and run this again."
        say(fix if run.failed else "Nothing to change.")
        return
    say("\nRestart the client." if run.write else "\nNothing was written. Run this again with --write.")
    changed = clients.ALL if clients.UNKNOWN in run.changed else run.changed
    if still_open := [client for client in clients.ALL if client in changed and client not in closed]:
        say("A client's own shell and file tools do not pass through Stockade. Restrict them:")
        for client in still_open:
            say(f"  {client.name}: {client.own_tools}")


def adopt(file: str | None, write: bool, others: bool, alone: bool, in_git: bool, undo: bool) -> None:
    with as_user_errors():
        host = hosts.current()
    if file:
        place = clients.place_of(Path(os.path.abspath(file)))
        places, folder = [place], (place.project or Path.cwd()).resolve()
        project = exclusive.project_around(folder)
        closable = [client for client in exclusive.PROGRAMS if client == place.client]
    else:
        places, folder = clients.found(), Path.cwd()
        project = exclusive.project_around(folder)
        closable = exclusive.in_use(project, folder)
    if not host and "WSL_DISTRO_NAME" in os.environ and hosts.HOME_VARIABLE not in os.environ:
        say(f"To include the clients of Windows, set {hosts.HOME_VARIABLE} to /mnt/c/Users/NAME.", "yellow")
    if alone and not closable:
        raise UserError(
            "--exclusive is for Claude Code, Codex and Gemini CLI. Name a configuration file of one of them."
        )
    if not places and not alone and not (undo and closable):
        raise UserError("No client's configuration was found here or in your home directory. Name the file.")

    run = Run(write, others, in_git)
    if undo or (alone and write):
        try:
            renames.follow(project)
        except OSError as error:
            raise UserError(f"The backups cannot be used, so nothing was changed: {error}. Mend that file.") from None
    if undo:
        _undo(places, [path for client in closable for path in exclusive.files_of(client, project)], project, run)
        if not run.failed:
            _say_what_is_left(closable, project, folder, run)
        sys.exit(1 if run.failed else 0)
    policy = ensure_policy(project, folder, closable, write) if alone else None
    for place in places:
        with _step(_heading(place), run):
            adopt_entries(place, run)
    if alone:
        _close(closable, project, folder, policy, run)
    _conclude(run, closable if alone else [])
    sys.exit(1 if run.failed else 0)
