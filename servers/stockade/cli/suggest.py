"""From refusals in the log to the smallest policy change that would allow them.

The model chose the names in these refusals, and the policy reads globs, variables and links in what it is given. So
a name is suggested only in a spelling that means that one thing. Anything else becomes a comment.

This runs outside any sandbox, so it resolves those names and never opens them.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from stockade.calls.text import one_line
from stockade.monitor.audit import MAX_REASON, Line
from stockade_policy import remotes
from stockade_policy.loading.load import OWN_SECRETS
from stockade_policy.model import Program
from stockade_policy.paths import within
from stockade_policy.scalars import escape

_PATH_REASON = re.compile(r"(?P<path>/.*) is (?P<state>outside the allowed directories|read-only|hidden|protected)")
_REMOTE_REASON = re.compile(r"no rule allows (?:the remote|a push of '(?P<branch>.*)' to) (?P<url>.*)")
_DATABASE_RULE = re.compile(r"postgres\.databases\.(?P<database>.*?)\.(?P<list>functions|tables|writes\.tables)")
_DATABASE_REASONS = {
    "tables": re.compile(r"the table (.*) is not offered"),
    "writes.tables": re.compile(r"(.*) may not be changed"),
    "functions": re.compile(r"the function (.*) (?:is volatile, so .*|could read around the table rules)"),
}
_SHORTENED = re.compile(r"<\d+ (more|characters)>|\*\*\*")  # how the log marks what it left out


@dataclass(frozen=True)
class _Addition:
    keys: tuple[str, ...]  # of a list in the policy
    item: object


class _ByHand(Exception):
    """Nothing is suggested. The message says what the person can do."""


def _require_resolved(path: str) -> None:
    if any(within(path, folder) for folder in remotes.KERNEL_FOLDERS):
        raise _ByHand(f"{path} is not an ordinary path, and can lead anywhere")
    real = os.path.realpath(path)
    if real != path:
        raise _ByHand(f"{path} leads to {real}; ask for it by that name")


def _holds_home(folder: str) -> bool:
    """Compared by inode, since a bind mount or a Windows drive gives a folder more than one name."""
    if not os.path.exists(folder):
        return False
    home = Path.home()
    holders = (home, *home.parents, *home.resolve().parents)
    return any(holder.exists() and holder.samefile(folder) for holder in holders)


def _grant(path: str, access: str) -> _Addition:
    _require_resolved(path)
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    if not os.path.isdir(folder):
        raise _ByHand(f"create {folder}, and add it to files.{access}")
    if _holds_home(folder):
        raise _ByHand(f"this would take all of {folder}; move {path} to a folder of its own")
    return _Addition(("files", access), escape(folder))


def _exception(path: str) -> _Addition:
    _require_resolved(path)
    # A pattern covers all that is below it, and ignores case: a made-up `.ENV` would open `.env`.
    if not os.path.isfile(path):
        raise _ByHand(f"{path} is not an existing file; name the files that you mean under files.except")
    pattern = re.sub(r"[*?\[\\]", r"\\\g<0>", path)
    if pattern.endswith(" "):  # the policy strips it, even after a backslash
        pattern = pattern.removesuffix(" ") + "[ ]"
    return _Addition(("files", "except"), escape(pattern))


def _remote(line: Line, url: str, branch: str | None) -> _Addition:
    if line.tool == "git_push" and not branch:
        branch = (line.arguments or {}).get("branch")
    if line.reason.count("' to ") > 1 or _SHORTENED.search(branch or "") or not remotes.can_name(url, branch):
        raise _ByHand("no rule can name just this remote and this branch")
    if url.startswith("/"):
        _require_resolved(url)
        if _holds_home(url.removesuffix("/.git") or "/"):
            raise _ByHand(f"the remote {url} is your home folder, or holds it")
    rule: dict[str, object] = {"url": escape(url)}
    if branch:
        rule["push"] = [escape(branch)]
    return _Addition(("git", "remotes"), rule)


def _command(key: str, command: list[str]) -> _Addition:
    if not command or _SHORTENED.search(str(command)) or not re.fullmatch(r"/\S+|[^\s/]+", command[0]):
        raise _ByHand("the log has too little of this command, or it names no program")
    program = re.sub(r"^command\.programs\.?|\.(exact|flags|options|arguments)$", "", key)
    if not program:
        program = command[0]
        if program.startswith("/"):
            _require_resolved(program)
    words = program.split()
    if command[: len(words)] != words:
        raise _ByHand(f"no small change allows this ({key})")
    arguments = [escape(word) for word in command[len(words) :]]
    return _Addition(("command", "programs", program, "exact"), arguments)


def _database_object(database: str, key: str, name: str) -> _Addition:
    parts = name.split(".")
    if len(parts) != 2 or not all(parts):
        raise _ByHand(f"the log does not show which schema {name} is in")
    # Without quotes, a part is a glob and ignores case.
    quoted = ".".join('"' + part.replace('"', '""') + '"' for part in parts)
    return _Addition(("postgres", "databases", database, *key.split(".")), escape(quoted))


def _addition(line: Line) -> _Addition:
    """Raises `_ByHand` if no addition allows just this call."""
    key, _, detail = (line.rule or "").removesuffix("]").partition("[")
    if key in ("files.hide", "files.protect", "tools.deny", "git.protected_branches") or ".hide_" in key:
        raise _ByHand(f"remove or narrow {detail or 'the entry'} under {key}")
    if len(line.reason) >= MAX_REASON or _SHORTENED.search(line.reason) or not line.reason.isprintable():
        raise _ByHand("the log has too little of this call, or it holds a control character")

    if about := _PATH_REASON.fullmatch(line.reason):
        if key in ("files.read", "files.write"):
            access = "write" if about["state"] == "read-only" else key.removeprefix("files.")
            return _grant(about["path"], access)
        if key in ("builtin.hide", "builtin.protect") and detail not in (".git", "/proc", OWN_SECRETS):
            return _exception(about["path"])

    if key == "git.remotes" and (about := _REMOTE_REASON.fullmatch(line.reason)):
        return _remote(line, about["url"], about["branch"])

    command = (line.arguments or {}).get("command")
    if key.startswith("command.programs") and isinstance(command, list):
        return _command(key, command)

    rule = _DATABASE_RULE.fullmatch(key)
    if rule and (about := _DATABASE_REASONS[rule["list"]].fullmatch(line.reason)):
        return _database_object(rule["database"], rule["list"], about[1])

    raise _ByHand(f"no small change allows this ({line.rule})")


def _runs_without_arguments(program: Program | None) -> bool:
    if program is None:
        return False
    return program.exact is None and not (program.flags or program.options or program.arguments)


def _add(change: dict[str, Any], addition: _Addition, programs: Mapping[str, Program]) -> None:
    *sections, name = addition.keys
    section = change
    for key in sections:
        section = section.setdefault(key, {})
    if name not in section:
        section[name] = []
        # A list of exact forms replaces the form with no arguments, so that one must be listed too.
        if name == "exact" and _runs_without_arguments(programs.get(sections[-1])):
            section[name].append([])
    if addition.item not in section[name]:
        section[name].append(addition.item)


def suggestions(refusals: Iterable[Line], programs: Mapping[str, Program]) -> str:
    change: dict[str, Any] = {}
    comments: list[str] = []
    for line in refusals:
        try:
            _add(change, _addition(line), programs)
        except _ByHand as advice:
            comments.append(one_line(f"# {line.tool}: {advice}."))
    if not change and not comments:
        return "# No refusal matches."
    heading = "# The model chose these calls. Review each line before you add it to the policy."
    text = yaml.safe_dump(change, default_flow_style=None, width=200) if change else ""
    return "\n".join([heading, *dict.fromkeys(comments), text])
