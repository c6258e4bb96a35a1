"""`stockade adopt --exclusive`."""

import json
from pathlib import Path

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.cli.adopt_entries import Run
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade.registry import enabled_servers
from stockade.setup.adopt import backups, exclusive, files, hosts, out_of_git
from stockade.setup.adopt.clients import Client
from stockade.setup.adopt.convert import refuse_host_home
from stockade.setup.adopt.entry import our_command
from stockade.setup.adopt.own_rules import own_rules
from stockade.setup.adopt.own_tools import Setting
from stockade.setup.init.policy import draft
from stockade.setup.init.repository import ignore_itself
from stockade_policy.policy import Policy


def _once(patterns: list[str]) -> list[str]:
    return list(dict.fromkeys(patterns))


def ensure_policy(project: Path, folder: Path, closable: list[Client], write: bool) -> Policy | None:
    """The project's own, or else a first one. None if that is only shown."""
    path = exclusive.policy_path(project)
    if Path.home().resolve().is_relative_to(project.resolve()):
        raise UserError(f"{project} holds your whole home directory. Run --exclusive in a project.")
    if host := hosts.holding(project):
        with as_user_errors():
            refuse_host_home(host, [str(project)])
    if path.parent.is_symlink():
        raise UserError(f"{path.parent} is a symbolic link. Remove it.")
    if path.exists():
        say(f"The project's policy is {path}. `stockade policy check` shows what it grants.")
    else:
        with as_user_errors():
            rules = [own_rules(client, project, folder) for client in closable]
            hide = [pattern for each in rules for pattern in each.hide]
            protect = [*exclusive.OBEYED, *(pattern for each in rules for pattern in each.protect)]
            text, notes = draft(project.resolve(), path.resolve(), hide=_once(hide), protect=_once(protect))
        say(f"The project gets the policy {path}:", "green")
        say("\n".join(f"      {line}" for line in text.splitlines() if line))
        for note in notes:
            say(f"    {note}", "yellow")
        if not write:
            return None
        try:
            files.create(path, text)
            ignore_itself(path.parent)
        except OSError as error:
            raise UserError(f"{path} was not written: {error.strerror}.") from None
    policy = load_policy(str(path))
    if not enabled_servers(policy):
        raise UserError(f"{path} turns no server on. Add a section, such as `filesystem: {{}}`.")
    return policy


def _change(path: Path, settings: list[Setting]) -> tuple[str | None, str, list[Setting]]:
    """The old text, the new one, and the settings that were missing."""
    try:
        old = files.read(path) if path.exists() else None
        return old, *exclusive.applied(old, files.is_toml(path), settings)
    except Failure as failure:
        raise Failure(f"{path}: {failure}") from None


def close_side_door(client: Client, project: Path, folder: Path, rules: list[Setting], run: Run) -> list[Path]:
    """For a client that starts in `folder`. Gives its files there. Each is checked before the first is written."""
    settings = exclusive.settings_for(client, project, folder, our_command(), in_git=run.in_git) + rules
    paths = list(dict.fromkeys(folder / setting.file for setting in settings))
    own = [path for path in paths if path.is_relative_to(folder)]
    changes = []
    for path in paths:
        old, new, missing = _change(path, [setting for setting in settings if folder / setting.file == path])
        if missing and path in own and not run.in_git and out_of_git.is_tracked(path):
            raise Failure(
                f"git tracks {path}, so paths of this machine would be committed. "
                f"To change it all the same, run this again with {out_of_git.IN_GIT}"
            )
        if missing:
            changes.append((path, old, new, missing))
    for path, old, new, missing in changes:
        for setting in missing:
            say(one_line(f"  {setting.file}: + {'.'.join(setting.keys)}: {json.dumps(setting.value)}"), "green")
        if run.write:
            backups.write_exclusive(path, old, new, run.stamp, project)
        run.changed.add(client)
    return own


def keep_out_of_git(project: Path, paths: list[Path], run: Run) -> None:
    for path, lines in out_of_git.exclusions(paths).items():
        old = files.read(path) if path.exists() else None
        if (new := out_of_git.with_lines(old or "", lines)) != old:
            say(one_line(f"  {path}: + {' '.join(lines)}"), "green")
            run.excluded = True
            if run.write:
                backups.write_exclusive(path, old, new, run.stamp, project)
    for path in out_of_git.seen_by_git(paths) if run.write else ():
        say(one_line(f"  Git still sees {path}, since a `!` rule in a .gitignore includes it."), "yellow")
