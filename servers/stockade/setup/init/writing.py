"""Rules as YAML that is short to read. Every value goes through `flow`, so none can leave its place."""

import re
from collections.abc import Iterator, Mapping

import yaml

from stockade.setup.init.programs import Group
from stockade.setup.init.rules import Rule
from stockade_policy.scalars import escape

_WIDTH = 116
_PLAIN = re.compile(r"(~/|[A-Za-z_./])([\w./+@ -]|:(?=[\w/]))*(?<! )|[0-9]+[A-Za-z]+", re.ASCII)
_COMMENTS = {
    "git": "the build takes its version from git; this has no URL, stash or hidden file",
    "stores": "read from yours; what it writes there goes to a private copy",
    "ports": "start it with `background: true`",
}


def flow(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if not isinstance(value, str):
        return str(value).lower()
    if _PLAIN.fullmatch(value) and isinstance(yaml.safe_load(value), str):
        return value
    return yaml.safe_dump(escape(value), default_style='"', width=float("inf"), allow_unicode=True).strip()


def entry(indent: str, key: str, value: object, comment: str = "") -> Iterator[str]:
    """On one line if it fits."""
    line = f"{indent}{key}: {flow(value)}"
    ending = f"   # {comment}" if comment else ""
    if isinstance(value, list) and len(line + ending) > _WIDTH:
        yield f"{indent}{key}:{ending}"
        yield from (f"{indent}  - {flow(item)}" for item in value)
    else:
        yield line + ending


def _pairs(env: Mapping[str, str]) -> list[str]:
    return [f"{flow(name)}: {flow(value)}" for name, value in env.items()]


def _env(group: Group, main: Group, prefix: str) -> Iterator[str]:
    """`prefix` comes before the variables that turn the registries on."""
    env, inherited = group.rule.get("env", {}), main.rule.get("env", {})
    if group is main:
        head = [f"      env: &{main.anchor}-env"] if env else ["      env:"]
        own = env
    else:
        head = ["      env:", f"        <<: *{main.anchor}-env"] if inherited else ["      env:"]
        own = {name: value for name, value in env.items() if inherited.get(name) != value}
    if own or group.online:
        yield from head
        yield from (f"        {pair}" for pair in _pairs(own))
        yield from (f"        {prefix}{pair}" for pair in _pairs(group.online))


def hook_lines(rule: Rule) -> Iterator[str]:
    yield "  hooks:   # pre-commit, commit-msg and pre-push run as staged commands"
    for key, value in rule.items():
        if key != "env":
            yield from entry("    ", key, value, _COMMENTS.get(key, ""))
    if env := rule.get("env"):
        yield "    env:"
        yield from (f"      {pair}" for pair in _pairs(env))


def program_lines(groups: list[Group], *, network: bool) -> Iterator[str]:
    prefix = "" if network else "# "
    for group in groups:
        main = groups[0]
        keys = [flow(key) for key in group.keys]
        if group is not main and group.rule == main.rule and not group.hosts:
            yield from (f"    {key}: *{main.anchor}" for key in keys)
            continue
        is_shared = len(keys) > 1 or (group is main and len(groups) > 1)
        yield f"    {keys[0]}: &{group.anchor}" if is_shared else f"    {keys[0]}:"
        if group is not main:
            yield f"      <<: *{main.anchor}"
        for key, value in group.rule.items():
            if key != "env" and (group is main or value != main.rule.get(key)):
                yield from entry("      ", key, value, _COMMENTS.get(key, ""))
        if group.hosts:
            advice = "" if network else "   # to fetch packages, uncomment this"
            if advice and group.online:
                advice += " and the lines under env"
            yield f"      {prefix}network: {flow(group.hosts)}{advice}"
        yield from _env(group, main, prefix)
        yield from (f"    {key}: *{group.anchor}" for key in keys[1:])
