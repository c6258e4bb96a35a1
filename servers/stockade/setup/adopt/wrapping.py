"""From the entry of any other server to a policy that runs it in a sandbox."""

import json
import os
import re
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.setup.adopt import recipes
from stockade.setup.adopt.conversion import Conversion, listed
from stockade.setup.adopt.entry import Entry
from stockade.setup.adopt.needs import BY_HAND, Needs
from stockade.setup.adopt.start_folder import add_start_folder

STATE_FOLDERS = (".config", ".local/share", ".local/state")


def _refuse_data_at_home(needs: Needs) -> None:
    """In a sandbox it would start afresh, and the person would think their data lost."""
    packages = [os.path.basename(word).partition("@")[0] for word in needs.entry.words if "mcp" in word]
    for name in filter(re.compile(r"\w[\w-]*").fullmatch, [needs.entry.name, *packages]):
        for path in (Path.home() / f".{name}", *(Path.home() / folder / name for folder in STATE_FOLDERS)):
            if path.exists() and not any(str(path) in grant for grant in (*needs.read, *needs.write)):
                raise Failure(f"it seems to keep its data in {path}. {BY_HAND}")


def wrap(entry: Entry) -> Conversion:
    """All that another server needs cannot be known, so it gets little, and the policy says where to add more."""
    if entry.host:
        raise Failure(f"it is a program of {entry.host.name}, and a sandbox runs only those of Linux")
    launcher = os.path.basename(entry.words[0])
    if launcher in ("docker", "podman", "ssh", "sudo", "wsl"):
        raise Failure(f"{launcher} cannot run inside a sandbox")
    if entry.settings.get("envFile"):
        raise Failure("the variables of its `envFile` would be lost. Name them under `env`, and run this again")
    needs = Needs(entry)
    recipes.apply(needs)
    needs.add_command()
    needs.add_variables()
    add_start_folder(needs)
    if not needs.trial:  # else a recipe knows where its data is
        _refuse_data_at_home(needs)
    name = re.sub(r"[^A-Za-z0-9]+", "_", entry.name).lstrip("_0123456789")[:30] or "server"
    lines = [
        f"command: {json.dumps(needs.command, ensure_ascii=False)}",
        f"env: {json.dumps(needs.env, ensure_ascii=False)}   # it gets no other variable",
        f"read: {listed(needs.read)}",
        f"write: {listed(needs.write)}   # move here what else it must change",
        *(["in_place: true   # that is its own data, so no undo is kept"] if needs.writes_only_new_folders else []),
        f"network: {listed(needs.network)}   # add the hosts that it calls",
        "cache: true   # its home directory lasts",
        *(["unix_sockets: true"] if needs.unix_sockets else []),
        'tools: ["*"]',
        'prefix: ""',
    ]
    policy = f"servers:\n  {name}:\n" + "".join(f"    {line}\n" for line in lines)
    return Conversion(["serve"], policy, needs.passed, needs.trial, needs.notes, needs.preparation)
