"""Which arguments a third party's tool may be given. The forms of a value are those of a command's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stockade_policy.commands import placeholder, value_problem
from stockade_policy.decision import Decision, deny, first_match
from stockade_policy.files import Files, decide_name
from stockade_policy.model import WordKind
from stockade_policy.scalars import suggest

Rules = Mapping[str, Mapping[str, WordKind]]  # by a tool's name or glob, and then by the argument


class Limited(NamedTuple):
    """A tool or a prompt, as it was pinned."""

    names: tuple[str, ...]
    properties: Mapping[str, Any]


def misspelt(server: str, rules: Rules, pinned: Sequence[Limited]) -> Decision | None:
    """A rule that meets nothing would leave open what it was meant to limit."""
    for glob, kinds in rules.items():
        rule = f"servers.{server}.arguments.{glob}"
        meant = [tool for tool in pinned if first_match([glob], *tool.names)]
        if not meant:
            hint = suggest(glob, [tool.names[0] for tool in pinned[:100]])
            return deny(
                rule, f"the policy limits '{glob}', but no such tool is pinned", f"The user can mend it. {hint}"
            )
        known = {name for tool in meant for name in tool.properties}
        if not known and all(glob in tool.names for tool in meant):
            continue  # such a tool takes only what the rules name, so a misspelt one opens nothing
        for name in kinds:
            if name not in known:
                reason = f"the policy limits the argument '{name}', which '{glob}' does not have"
                return deny(rule, reason, f"The user can mend it. {suggest(name, sorted(known))}")
    return None


def refusal(server: str, rules: Rules, tool: Limited, given: Mapping[str, Any], files: Files) -> Decision | None:
    """`files` are the server's own grants."""
    own = {glob: kinds for glob, kinds in rules.items() if kinds and first_match([glob], *tool.names)}
    known = tool.properties
    if not known and (given or not own.keys().isdisjoint(tool.names)):  # its schema does not say what it takes
        known = {name: {} for kinds in own.values() for name in kinds}
    for glob, kinds in own.items():
        limits = {name: kind for name, kind in kinds.items() if name in known}
        rule = f"servers.{server}.arguments.{glob}"
        # Some servers take `URL` for `url`.
        if given.keys() - known.keys():
            return deny(rule, "an argument is not in the tool's schema", f"Allowed: {', '.join(known)}.")
        for name, kind in limits.items():
            value = given.get(name)
            if value is None and isinstance(schema := known[name], dict):
                value = schema.get("default")
            if problem := _problem(kind, value, files):
                # The value is not repeated: it may be a secret, and the reason is logged.
                return deny(f"{rule}.{name}", f"the argument `{name}` {problem}", f"Allowed: {placeholder(kind)}.")
    return None


def _problem(kind: WordKind, value: Any, files: Files) -> str:
    if value is None or value == []:  # the server would choose, and might choose everything
        return "" if kind in ("text", "integer") else "must be given"
    for item in value if isinstance(value, list) else [value]:
        if item is None or isinstance(item, dict | list):
            return "is not a plain value, or a list of them"
        word = item if isinstance(item, str) else json.dumps(item)
        if problem := value_problem(kind, word, own_word=False):
            return problem
        if kind == "path" and ("://" in word or decide_name(files, files.absolute(word), "read").denied):
            return "is not a path that this server may read"
    return ""
