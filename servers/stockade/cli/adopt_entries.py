"""`stockade adopt`, for one file: each entry is converted, tried, and written."""

import json
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stockade.calls.text import one_line, without_passwords
from stockade.calls.tool import Failure
from stockade.cli.adopt_trial import try_entry
from stockade.cli.common import say
from stockade.setup.adopt import backups, clients, documents, exclusive, files, restrictions, served
from stockade.setup.adopt.conversion import Conversion
from stockade.setup.adopt.convert import convert, recognise
from stockade.setup.adopt.entry import Entry, entry_at, is_off, is_ours, launch_of, our_command
from stockade.setup.adopt.wrapping import wrap
from stockade_policy.loading.load import config_folder


@dataclass
class Run:
    write: bool
    others: bool  # whether to wrap the servers that are not reference servers
    in_git: bool  # whether git may see what `--exclusive` writes
    stamp: int = field(default_factory=time.time_ns)
    policies: dict[Path, str] = field(default_factory=dict)
    changed: set[clients.Client] = field(default_factory=set)
    excluded: bool = False  # whether files were added to those that git ignores
    failed: bool = False

    def policy_path(self, name: str, text: str) -> Path:
        """A path that is free, or that already has this very text."""
        stem = re.sub(r"\W+", "-", name.lower()).strip("-")[:80] or "server"
        path = Path(config_folder(), f"{stem}.yaml")
        number = 1
        while self.policies.get(path, text) != text or (path.exists() and path.read_bytes() != text.encode()):
            number += 1
            path = Path(config_folder(), f"{stem}-{number}.yaml")
        self.policies[path] = text
        return path


def _conversion(entry: Entry, others: bool) -> tuple[Conversion, str]:
    """With where the client restricts its tools."""
    known = recognise(entry.command)
    if not known and not others:
        raise Failure("it is not one of the reference servers (--wrap sandboxes those too)")
    if is_off(entry.settings):
        raise Failure("it is turned off")
    restricted_by = restrictions.restricted_by(entry)
    return convert(entry, *known, restricted_by) if known else wrap(entry), restricted_by


def _launcher(entry: Entry, conversion: Conversion) -> tuple[list[str], dict[str, str]]:
    """What goes in front of Stockade's command, and what the entry's `env` needs for that."""
    return entry.host.launcher(list(conversion.variables(entry))) if entry.host else ([], {})


def _show_conversion(name: str, conversion: Conversion, policy: Path | None) -> None:
    heading = f"  {name}: becomes `stockade {' '.join(conversion.arguments)}`"
    if policy:
        heading += f", with {policy}:"
    say(heading, "green")
    say("\n".join(f"      {line}" for line in conversion.policy.splitlines() if line))
    for note in conversion.notes:
        say(f"    {one_line(note)}", "yellow")


def _show_change(old_argv: list[str], new_argv: list[str], env: dict[str, str]) -> None:
    """Only the values that change: the lines around them may hold tokens."""
    say(without_passwords(f"    - {json.dumps(old_argv, ensure_ascii=False)}"), "red")
    say(f"    + {json.dumps(new_argv, ensure_ascii=False)}", "green")
    if env:
        say(f"    + env: {', '.join(env)}", "green")


def _with_entry(text: str, toml: bool, keys: documents.Keys, old: Entry, argv: list[str], env: dict[str, str]) -> str:
    where, program, _ = launch_of(keys, old.settings)
    text = documents.put(text, toml, (*where, program), argv[0])
    text = documents.put(text, toml, (*where, "args"), argv[1:])
    if old.env:
        for variable, value in env.items():
            text = documents.put(text, toml, (*where, "env", variable), value)
    elif env:
        text = documents.put(text, toml, (*where, "env"), env)
    return text


def _say_it_is_ours(name: str, place: clients.Place, settings: dict[str, Any]) -> None:
    named = served.policy_of(place.client, settings, place.project) if place.project else None
    if place.project and served.is_stale(named, exclusive.project_around(place.project)):
        say(one_line(f"  {name}: Stockade, but its policy {named} is missing or another project's."), "yellow")
    else:
        say(f"  {name}: already Stockade.")


def adopt_entries(place: clients.Place, run: Run) -> None:
    old = new = files.read(place.path)
    toml = files.is_toml(place.path)
    for keys, settings in documents.entries(documents.read(old, toml)):
        name = one_line(keys[-1])
        if is_ours(settings):
            _say_it_is_ours(name, place, settings)
            continue
        try:
            entry = entry_at(place, keys, settings)
            conversion, restricted_by = _conversion(entry, run.others)
            launcher, passing = _launcher(entry, conversion)
        except (Failure, OSError) as failure:
            say(one_line(f"  {name}: left as it is: {failure}."), "yellow")
            continue

        argv = [*our_command(), *conversion.arguments]
        comment = f"# Made by `stockade adopt` for {name} in {one_line(str(place.path))}."
        policy_text = f"{comment}\nversion: 1\n\n{conversion.policy}"
        policy = None
        if conversion.policy:
            policy = run.policy_path(f"{place.client.name} {name}", policy_text)
            argv += ["--policy", str(policy)]
        _show_conversion(name, conversion, policy)

        if run.write:
            if policy:
                policy.parent.mkdir(parents=True, exist_ok=True)
                policy.write_text(policy_text, "utf-8")
            try:
                say(f"    {try_entry(argv, entry, conversion, restricted_by)}")
            except (Failure, OSError) as failure:
                say(f"    Left as it is: {failure}", "red")
                run.failed = True
                continue
        _show_change(entry.words, launcher + argv, conversion.env | passing)
        new = _with_entry(new, toml, keys, entry, launcher + argv, conversion.env | passing)

    if new != old:
        if run.write:
            say(f"Written. The backup is {backups.write(place.path, old, new, run.stamp)}")
        run.changed.add(place.client)
