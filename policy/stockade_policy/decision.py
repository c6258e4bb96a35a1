"""The decision on one request, and the rules that depend on a tool's name alone."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from stockade_policy.model import Tools


class Decision(Struct, frozen=True):
    effect: Literal["allow", "confirm", "deny"]
    rule: str
    reason: str = ""
    instead: str = ""

    @property
    def denied(self) -> bool:
        return self.effect == "deny"

    @property
    def refusal(self) -> str:
        return f"Access denied: {self.reason} (rule: {self.rule}). {self.instead}".rstrip()


def allow(rule: str) -> Decision:
    return Decision("allow", rule)


def deny(rule: str, reason: str, instead: str = "") -> Decision:
    return Decision("deny", rule, reason, instead)


def confirm(rule: str, question: str = "") -> Decision:
    return Decision("confirm", rule, question)


def first_match(globs: Iterable[str], *names: str) -> str | None:
    """The first glob that matches any of the names."""
    for glob in globs:
        for name in names:
            if fnmatchcase(name, glob):
                return glob
    return None


def decide_tool(tools: Tools, *names: str) -> Decision:
    """Decide on a tool, given every name that it goes by."""
    if glob := first_match(tools.deny, *names):
        return deny(f"tools.deny[{glob}]", f"the policy turns {names[0]} off", "Use one of the listed tools.")
    if glob := first_match(tools.confirm, *names):
        return confirm(f"tools.confirm[{glob}]")
    return allow("tools")
