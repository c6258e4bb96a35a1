"""Decides which arguments a third party's tool may be given. Values have the same kinds as a command's arguments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from stockade_policy.commands import placeholder, value_problem
from stockade_policy.decision import Decision, deny, first_match
from stockade_policy.files import Files, decide_name
from stockade_policy.model import WordKind
from stockade_policy.scalars import suggest

Rules = Mapping[str, Mapping[str, WordKind]]  # by a tool's name or glob, and then by the argument


class PinnedTool(NamedTuple):
    """A pinned tool or prompt that rules may apply to: all its names, and the properties of its schema."""

    names: tuple[str, ...]
    properties: Mapping[str, Any]


def check_rules_match(server: str, rules: Rules, pinned: Sequence[PinnedTool]) -> Decision | None:
    """Return a denial if a rule names no pinned tool, or an argument that its tools do not have.

    Such a rule would leave unrestricted the argument that it was meant to limit.
    """
    for glob, kinds in rules.items():
        rule = f"servers.{server}.arguments.{glob}"
        matching_tools = [tool for tool in pinned if first_match([glob], *tool.names)]
        if not matching_tools:
            hint = suggest(glob, [tool.names[0] for tool in pinned[:100]])
            return deny(
                rule, f"the policy limits '{glob}', but no such tool is pinned", f"The user can mend it. {hint}"
            )
        known_arguments = {name for tool in matching_tools for name in tool.properties}
        if not known_arguments and all(glob in tool.names for tool in matching_tools):
            continue  # such a tool accepts only arguments that the rules name, so a typo allows nothing
        for name in kinds:
            if name not in known_arguments:
                reason = f"the policy limits the argument '{name}', which '{glob}' does not have"
                return deny(rule, reason, f"The user can mend it. {suggest(name, sorted(known_arguments))}")
    return None


def check_arguments(
    server: str, rules: Rules, tool: PinnedTool, given: Mapping[str, Any], files: Files
) -> Decision | None:
    """Return a denial if the `given` arguments break a rule. `files` holds the server's own grants."""
    tool_rules = {glob: kinds for glob, kinds in rules.items() if kinds and first_match([glob], *tool.names)}
    known_arguments = tool.properties
    # If the schema lists no arguments, take those that the rules name as the only known ones.
    if not known_arguments and (given or not tool_rules.keys().isdisjoint(tool.names)):
        known_arguments = {name: {} for kinds in tool_rules.values() for name in kinds}
    for glob, kinds in tool_rules.items():
        limits = {name: kind for name, kind in kinds.items() if name in known_arguments}
        rule = f"servers.{server}.arguments.{glob}"
        # Refuse unknown names: some servers accept `URL` for `url`, which would bypass the rule on `url`.
        if given.keys() - known_arguments.keys():
            return deny(rule, "an argument is not in the tool's schema", f"Allowed: {', '.join(known_arguments)}.")
        for name, kind in limits.items():
            value = given.get(name)
            if value is None and isinstance(schema := known_arguments[name], dict):
                value = schema.get("default")
            if problem := _problem(kind, value, files):
                # The value is not repeated: it may be a secret, and the reason is logged.
                return deny(f"{rule}.{name}", f"the argument `{name}` {problem}", f"Allowed: {placeholder(kind)}.")
    return None


def _problem(kind: WordKind, value: Any, files: Files) -> str:
    """Return why the value is refused, or an empty string if it is allowed."""
    if value is None or value == []:  # without a value the server picks a default, which might cover everything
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
