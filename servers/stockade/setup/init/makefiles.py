"""The shell commands in Makefiles, with their plain variables filled in. Make is not asked: it would run them."""

import re
from collections.abc import Iterable, Iterator

_ASSIGNMENT = re.compile(r"^ *(?:(?:export|override) +)?([\w.-]+)[ \t]*([:?!]*)=[ \t]*([^#\n]*)", re.MULTILINE)
_DEFINITION = re.compile(r"^define +([\w.-]+)[^\n]*\n(.*?)(?:^endef|\Z)", re.MULTILINE | re.DOTALL)
_RECIPE = re.compile(r"^(?:\t|[^\s#:=][^\n#:=]*+:[^\n#=;]*+;)(.*)", re.MULTILINE)
_REFERENCE = re.compile(r"\$[({]([^(){}]*)[)}]")
_PREFIX = re.compile(r"^[ \t@+-]+", re.MULTILINE)
_LOOKUP = re.compile(r"shell +(?:which|command -v) +(\S+).*")
_BUILT_IN = {"MAKE": ["make"], "CC": ["cc"], "CXX": ["g++"], "CURDIR": ["."]}
_DOLLAR = "\0"  # stands for `$$` until make's own references are gone
_MAX_DEPTH = 6
_MAX_VALUES = 3  # of a variable that is set in several branches
_MAX_CHARS = 4000  # of a line or a value, which could otherwise double at each depth


def commands_in(makefiles: Iterable[str]) -> Iterator[str]:
    text = "\n".join(makefiles).replace("\\\n", " ").replace("$$", _DOLLAR)
    variables: dict[str, list[str]] = {}
    for name, body in _DEFINITION.findall(text):
        variables.setdefault(name, []).append(body)
    text = _DEFINITION.sub("", text)
    lines = ["$(SHELL)", *_RECIPE.findall(text)]
    for name, kind, value in _ASSIGNMENT.findall(text):
        value = f"$(shell {value})" if kind == "!" else value.strip()
        variables.setdefault(name, []).append(value)
        if "$(shell " in value:
            lines.append(f": {value}")  # only what is inside runs
    variables = _BUILT_IN | variables
    for line in dict.fromkeys(lines):
        for choice in range(_MAX_VALUES if "$" in line else 1):
            for command in _expanded(line, variables, choice):
                yield _PREFIX.sub("", command).replace(_DOLLAR, "$")


def _expanded(line: str, variables: dict[str, list[str]], choice: int) -> list[str]:
    """The line, and then the command of each `$(shell ...)` in it."""
    commands = []

    def value_of(reference: re.Match[str]) -> str:
        inside = reference[1]
        if lookup := _LOOKUP.fullmatch(inside):
            return lookup[1]
        if inside.startswith("shell "):
            commands.append(inside.removeprefix("shell "))
            return f"{_DOLLAR}_"
        values = variables.get(inside.removeprefix("call ").partition(",")[0].strip(), [""])
        return values[choice % len(values)][:_MAX_CHARS]

    for _ in range(_MAX_DEPTH):
        line = _REFERENCE.sub(value_of, line[:_MAX_CHARS])
    return [line[:_MAX_CHARS], *commands]
