"""From refusals in the log to the smallest policy change that would allow them. The model wrote their arguments."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import yaml

from stockade.calls.text import one_line
from stockade.monitor.audit import Line
from stockade_policy.loading.load import OWN_SECRETS
from stockade_policy.model import Program
from stockade_policy.paths import within

Addition = tuple[tuple[str, ...], object]  # a list in the policy, and its new item


def _literal(path: str) -> str:
    return re.sub(r"[*?\[\\]", r"\\\g<0>", path)


def _addition(line: Line) -> Addition | str:
    """What to add, or else what to do by hand."""
    key, _, detail = (line.rule or "").removesuffix("]").partition("[")
    about = re.fullmatch(
        r"(/.*) is (outside the allowed directories|read-only|hidden|protected)", line.reason, re.DOTALL
    )
    command = (line.arguments or {}).get("command")
    if about and key in ("files.read", "files.write"):
        folder = about[1] if os.path.isdir(about[1]) else os.path.dirname(about[1])
        access = "write" if about[2] == "read-only" else key.removeprefix("files.")
        if not os.path.isdir(folder):
            return f"create {folder}, and add it to files.{access}"
        if within(os.path.expanduser("~"), folder):
            return f"this would take all of {folder}; move {about[1]} to a folder of its own"
        return ("files", access), folder
    if about and key in ("builtin.hide", "builtin.protect") and detail not in (".git", "/proc", OWN_SECRETS):
        return ("files", "except"), _literal(about[1])
    if key in ("files.hide", "files.protect", "tools.deny", "git.protected_branches") or ".hide_" in key:
        return f"remove or narrow {detail or 'the entry'} under {key}"
    if found := re.fullmatch(r"no rule allows (?:the remote|a push of '(.*)' to) (.*)", line.reason):
        branch = found[1] or (line.arguments or {}).get("branch")
        return ("git", "remotes"), {"url": found[2], **({"push": [branch]} if branch else {})}
    if key.startswith("command.programs") and isinstance(command, list) and not key.endswith(".write"):
        if re.search(r"<\d+ (more|characters)>", str(command)) or not re.fullmatch(r"/\S+|[^\s/]+", command[0]):
            return "the log has too little of this command, or it names no program"
        program = re.sub(r"^command\.programs\.?|\.(exact|flags|options|arguments)$", "", key) or command[0]
        return ("command", "programs", program, "exact"), command[len(program.split()) :]
    database = re.fullmatch(r"postgres\.databases\.(.*?)\.(functions|tables|writes\.tables)", key)
    if database and (found := re.match(r"(?:the function |the table )?(\S+\.\S+) ", line.reason)):
        return ("postgres", "databases", database[1], *database[2].split(".")), found[1]
    return f"no small change allows this ({line.rule})"


def suggestions(refusals: Iterable[Line], programs: Mapping[str, Program]) -> str:
    change: dict[str, Any] = {}
    by_hand: dict[str, None] = {}
    for line in refusals:
        if isinstance(found := _addition(line), str):
            by_hand[one_line(f"# {line.tool}: {found}.")] = None
            continue
        (*sections, name), item = found
        place = change
        for section in sections:
            place = place.setdefault(section, {})
        bare = programs.get(sections[-1]) if name == "exact" else None
        if bare and bare.exact is None and not (bare.flags or bare.options or bare.arguments):
            place.setdefault(name, [[]])  # a list of exact forms would end its use with no arguments
        if item not in place.setdefault(name, []):
            place[name].append(item)
    if not change and not by_hand:
        return "# No refusal matches."
    text = yaml.safe_dump(change, default_flow_style=None, width=200).replace("${", "$${") if change else ""
    return "\n".join(
        ["# The model chose these calls. Review each line before you add it to the policy.", *by_hand, text]
    )
