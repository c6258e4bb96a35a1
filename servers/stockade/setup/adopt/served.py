"""The policy that a client's entry for Stockade names, and whether it suits the folder in which the client starts."""

import os
from pathlib import Path
from typing import Any

from stockade.calls.tool import Failure
from stockade.registry import installation
from stockade.setup.adopt import clients, files, hosts, in_effect
from stockade.setup.adopt.clients import CLAUDE_CODE, Client
from stockade.setup.adopt.documents import list_at, value_at
from stockade.setup.adopt.entry import Entry, is_off, is_ours
from stockade_policy.loading.load import load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue

SERVER = "stockade"
POLICY = ".stockade/policy.yaml"
RUN_HERE = "Run `stockade adopt --exclusive --write` in this folder"
_OPTION = "--policy"


def _position(arguments: list[Any]) -> int | None:
    """Of the word that holds the policy's path."""
    for index, word in enumerate(map(str, arguments)):
        if word.startswith(f"{_OPTION}=") or (index and arguments[index - 1] == _OPTION):
            return index
    return None


def policy_of(client: Client, entry: dict[str, Any], folder: Path) -> Path | None:
    """None if the entry's arguments name none, or only the client can tell which."""
    arguments = list_at(entry, ("args",))
    if (index := _position(arguments)) is None:
        return None
    try:
        word = str(arguments[index]).removeprefix(f"{_OPTION}=")
        return Path(Entry(SERVER, client, folder, [], {}, entry).host_path(word))
    except Failure:
        return None


def is_stale(named: Path | None, project: Path) -> bool:
    """Whether it is missing or another project's, as after a rename or a copy. Any other is the person's choice."""
    if not named or os.path.realpath(named) == os.path.realpath(project / POLICY):
        return False
    return not os.path.exists(named) or named.match(POLICY)


def arguments_with(entry: dict[str, Any], policy: Path) -> list[Any]:
    arguments = list_at(entry, ("args",))
    return [
        (f"{_OPTION}={policy}" if str(word).startswith(f"{_OPTION}=") else str(policy))
        if index == _position(arguments)
        else word
        for index, word in enumerate(arguments)
    ]


def _main_trees_entry(client: Client, folder: Path) -> dict[str, Any] | None:
    """Claude Code prefers the person's own entry, which it uses in all of a repository's work trees."""
    if client != CLAUDE_CODE:
        return None
    own = files.document(clients.personal_file(client, hosts.holding(folder)))
    entry = value_at(own, ("projects", str(in_effect.main_work_tree(folder)), "mcpServers", SERVER))
    return entry if isinstance(entry, dict) else None


def _advice(client: Client, project: Path, folder: Path, path: Path) -> str:
    main = in_effect.main_work_tree(folder)
    if _main_trees_entry(client, folder) and not folder.is_relative_to(main):
        return (
            f"Claude Code uses the entry of {main} in each of its work trees. Add {project} to files.write in {path}. "
            "Or run `stockade adopt --undo` there, and `stockade adopt --exclusive --in-git --write` in each work tree"
        )
    return RUN_HERE if is_stale(path, project) else "Grant the folder there, or change the entry's --policy"


def _checked(client: Client, project: Path, folder: Path, path: Path) -> Policy:
    if not path.exists():
        raise Failure(f"its Stockade server cannot start, since {path} is missing. {RUN_HERE}")
    try:
        policy = load(str(path), installation())
    except (PolicyError, BadValue):
        raise Failure(f"its Stockade server's policy does not load. `stockade policy check {path}` says why") from None
    grants_a_part = any(Path(grant.path).is_relative_to(folder) for grant in policy.files.grants)
    if not policy.files.grant_for(str(folder)) and (is_stale(path, project) or not grants_a_part):
        advice = _advice(client, project, folder, path)
        raise Failure(f"its Stockade server has the policy {path}, which does not grant this folder. {advice}")
    return policy


def policy_served(client: Client, project: Path, folder: Path) -> Policy | None:
    """None if no entry names one. Raises `Failure` if the client gets no tools for `folder`."""
    known = dict(in_effect.servers(client, folder))
    ours = {name: entry for name, entry in known.items() if is_ours(entry) and not is_off(entry)}
    if not ours:
        raise Failure(f"it has no Stockade server here. {RUN_HERE}")
    faults = []
    for name in [SERVER] if SERVER in ours else ours:
        try:
            if why := in_effect.why_disabled(client, folder, name):
                raise Failure(why)
            path = policy_of(client, ours[name], folder)
            return _checked(client, project, folder, path) if path else None
        except Failure as failure:
            faults.append(failure)
    raise faults[0]
