"""The policy change that allows one command, with what its program needs to run."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from stockade.setup.init.knowledge import ecosystems
from stockade.setup.init.rules import rule_for
from stockade.setup.suggest.additions import SHORTENED, ByHand, Change, require_resolved
from stockade_policy import commands
from stockade_policy.decision import Decision
from stockade_policy.files import decide_name
from stockade_policy.model import Program
from stockade_policy.paths import overlaps, within
from stockade_policy.policy import Policy
from stockade_policy.programs import argument_path, files_for, grant_of, search_path_for
from stockade_policy.scalars import escape
from stockade_sandbox.bwrap import SYSTEM_PATH

Rule = dict[str, Any]

_BEYOND_READING = ("write", "network", "reveal", "git", "unix_sockets", "unprotect", "shared", "ports")


def is_about_words(rule: str | None) -> bool:
    """Whether the rule refused a program or its arguments."""
    return bool(re.fullmatch(r"command\.programs(\..*\.(exact|flags|arguments|options\[.*\]))?", rule or ""))


def _programs(policy: Policy) -> dict[str, Program]:
    return policy.document.command.programs if policy.document.command else {}


def _directory(policy: Policy, named: str | None) -> str:
    return policy.files.absolute(named or (policy.files.roots or ["/"])[0])


def refusal(policy: Policy, command: list[str], directory: str | None) -> Decision | None:
    """As the command server decides."""
    programs = _programs(policy)
    start = _directory(policy, directory)

    def decide_path(word: str) -> Decision:
        program = programs[commands.find(programs, command) or ""]
        files = files_for(policy.files, grant_of(policy.files, start), program)
        return decide_name(files, argument_path(files, start, word), "read")

    decision = commands.decide_command(programs, command, decide_path)
    return decision if decision.denied else None


def _require_program(name: str) -> None:
    if re.search(r"\s", name) or not name.isprintable() or SHORTENED.search(name) or not name:
        raise ByHand("the command names no program; it must be a list of words, since there is no shell")
    if name.startswith("/"):
        require_resolved(name)
        # The path is mounted for the program, whatever it is.
        if not os.path.isfile(name) or not os.access(name, os.X_OK):
            raise ByHand(f"{name} is not a program")
    elif "/" in name:
        raise ByHand(f"no rule can name {name}; ask for it as {os.path.basename(name)}, or by its absolute path")


def _exact(key: str, command: list[str]) -> list[str]:
    if any(SHORTENED.search(word) for word in command):
        raise ByHand(f"the log has only a part of this `{key}` command; `arguments: any` would allow every one")
    return [escape(word) for word in command[len(key.split()) :]]


def _rule_in(root: str, name: str, policy: Policy) -> Rule | None:
    if root != "/":
        return rule_for(name, Path(root), policy.writable)
    with tempfile.TemporaryDirectory() as no_project:
        return rule_for(name, Path(no_project), policy.writable)


def _needs(name: str, directory: str, policy: Policy) -> Rule | None:
    """What the program needs besides its arguments, or None if it is not installed."""
    root = grant_of(policy.files, directory)
    rule = _rule_in(root, name, policy)
    if rule is None and directory != root and within(os.path.realpath(directory), root) and root != "/":
        rule = _rule_in(os.path.realpath(directory), name, policy)  # a part of the project may have its own tools
    if rule is None:
        return None
    if os.path.basename(name) == "git":
        rule["git"] = "filtered"
    if not policy.document.sandbox or not policy.files.write_roots:  # nothing could be staged
        rule.pop("write", None)
    granted = [*policy.files.roots, *policy.writable]
    rule["stores"] = [store for store in rule.get("stores", ()) if not overlaps(os.path.expanduser(store), granted)]
    return {key: _escaped(value) for key, value in rule.items() if value}


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    return escape(value) if isinstance(value, str) else value


def _is_found(name: str, program: Program, directory: str, policy: Policy) -> bool:
    search = search_path_for(name, grant_of(policy.files, directory), program.path)
    return bool(shutil.which(name, path=":".join([*search, SYSTEM_PATH])))


def _settings(program: Program) -> Rule:
    """The keys that the rule sets."""
    default = msgspec.to_builtins(Program())
    return {key: value for key, value in msgspec.to_builtins(program).items() if value != default[key]}


def _lacking(needs: Rule, program: Program) -> Rule:
    """A value that the person has set stays."""
    has = _settings(program)
    lacking: Rule = {}
    for key, value in needs.items():
        if key not in has:
            lacking[key] = value
        elif isinstance(value, dict):
            lacking[key] = {name: item for name, item in value.items() if name not in has[key]}
        elif isinstance(value, list):
            there = [os.path.expanduser(item) if isinstance(item, str) else item for item in has[key]]
            lacking[key] = [item for item in value if item not in there and os.path.expanduser(str(item)) not in there]
    return {key: value for key, value in lacking.items() if value}


def _new_rule(name: str, directory: str, policy: Policy, notes: list[str]) -> Rule:
    if name.startswith("/"):
        folder, bare_name = os.path.split(name)
        needs = _needs(bare_name, directory, policy) or {}
        if {name, folder} & {*map(os.path.expanduser, needs.get("path", ())), *SYSTEM_PATH.split(":")}:
            return needs
        notes.append(f"{name} is not on your PATH, so it may need more under `read`")
        return {}
    if (found := _needs(name, directory, policy)) is not None:
        return found
    # The person may have told a subcommand's rule where the program is.
    for key, program in _programs(policy).items():
        if key.split()[0] == name and _is_found(name, program, directory, policy):
            has = _settings(program)
            return {setting: _escaped(has[setting]) for setting in ("path", "read") if setting in has}
    raise ByHand(f"{name} is not installed, in the project or in a folder of your PATH that the model cannot write")


def _more_for(key: str, program: Program, directory: str, policy: Policy, notes: list[str]) -> Rule:
    """A rule that finds its program is the person's choice. What it gets would hold for its other forms too."""
    name = key.split()[0]
    if granted := [setting for setting in _BEYOND_READING if setting in _settings(program)]:
        notes.append(f"What `{key}` has under {', '.join(granted)} would hold for all its arguments")
    if not _is_found(name, program, directory, policy):
        needs = _new_rule(name, directory, policy, notes)
        return _lacking({setting: needs[setting] for setting in needs if setting not in _BEYOND_READING}, program)
    return {}


def _installing(command: list[str]) -> str | None:
    """The words with which the command fetches packages, such as `uv add`."""
    known = (words for ecosystem in ecosystems().ecosystems.values() for words in ecosystem.install)
    return next((words for words in known if command[: len(words.split())] == words.split()), None)


def change(command: list[str], named_directory: str | None, policy: Policy, notes: list[str]) -> Change:
    directory = _directory(policy, named_directory)
    programs = _programs(policy)
    # The longest key decides, so the form goes there. A new key is one word, and so takes no call from another.
    key = commands.find(programs, command)
    if key is None:
        key = command[0]
        _require_program(key)
        rule = {"exact": [_exact(key, command)], **_new_rule(key, directory, policy, notes)}
    else:
        program = programs[key]
        forms = [_exact(key, command)]
        if program.exact is None and not (program.flags or program.options or program.arguments):
            forms.insert(0, [])  # a list of forms replaces the form with no arguments
        rule = {"exact": forms, **_more_for(key, program, directory, policy, notes)}
    if (words := _installing(command)) and not (key in programs and programs[key].network):
        notes.append(f"`{words}` gets no network. To fetch packages, copy its rule from what `policy init` writes")
    return {"command": {"programs": {key: rule}}}


def change_without_policy(command: list[str], rule: str, notes: list[str]) -> Change:
    key = re.sub(r"^command\.programs\.?|\.(exact|flags|options\[.*\]|arguments)$", "", rule)
    if not key:
        key = command[0]
        _require_program(key)
        notes.append("To learn what a program needs to run, name its policy with --policy")
    if command[: len(key.split())] != key.split():
        raise ByHand(f"no small change allows this ({rule})")
    return {"command": {"programs": {key: {"exact": [_exact(key, command)]}}}}


def hints(change: Change) -> Iterator[str]:
    for key, rule in change.get("command", {}).get("programs", {}).items():
        if (count := len([form for form in rule.get("exact", ()) if form])) > 1:
            yield f"`{key}` was refused with {count} lists of arguments. `arguments: any` would allow every list."
