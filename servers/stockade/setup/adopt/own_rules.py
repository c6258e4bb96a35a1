"""The rules that a client has for its own tools. Under `--exclusive`, ours do that work, and must not do more."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from stockade.registry import service_class
from stockade.setup.adopt import clients, files, hosts, in_effect, out_of_git
from stockade.setup.adopt.documents import list_at
from stockade_policy.policy import Policy

_RULE = re.compile(r"(?P<tool>\w+)\((?P<what>.+)\)")
_WILDCARD = re.compile(r"\\(?P<escaped>.)|\[(?![!^])(?P<first>.)[^]]*\]|\[.[^]]+\]|\*+|\?")
_FILE_TOOLS = {"rm": "delete_file", "mv": "move_file", "cp": "copy_file", "mkdir": "create_directory"}


@dataclass
class OwnRules:
    hide: list[str] = field(default_factory=list)
    protect: list[str] = field(default_factory=list)
    commands: dict[str, str] = field(default_factory=dict)  # how one starts, and `deny` or `ask`
    unread: list[str] = field(default_factory=list)  # files with rules that are not carried over

    def missing_from(self, policy: Policy, project: Path) -> list[str]:
        """The lines that the policy's `files` lacks."""
        hide = [pattern for pattern in dict.fromkeys(self.hide) if is_open(policy, project, pattern, write=False)]
        protect = [pattern for pattern in dict.fromkeys(self.protect) if is_open(policy, project, pattern, write=True)]
        return [f"{key}: {_in_yaml(patterns)}" for key, patterns in (("hide", hide), ("protect", protect)) if patterns]

    def tools(self, effect: str, policy: Policy) -> list[str]:
        """Those of ours that the client is to deny, or to ask about. It cannot tell one program from another."""
        programs = {key.split()[0] for key in policy.document.command.programs} if policy.document.command else set()
        found = []
        for command, wanted in self.commands.items():
            program, *rest = command.split()
            if program in programs and effect == "ask":
                found.append("run_command")
            if wanted == effect and program in _FILE_TOOLS:
                found.append(_FILE_TOOLS[program])
            if wanted == effect and program == "git":
                start = f"git_{rest[0].replace('-', '_')}" if rest else "git_"
                found += [tool for tool in service_class("git").tools if tool.startswith(start)]
        return list(dict.fromkeys(found))


def _in_yaml(patterns: list[str]) -> str:
    text = yaml.safe_dump(patterns, default_flow_style=True, default_style="'", width=math.inf, allow_unicode=True)
    return text.strip()


def is_open(policy: Policy, project: Path, pattern: str, *, write: bool) -> bool:
    """Tried with a path that the pattern matches, with and without a folder in the place of `**`."""
    return any(_is_granted(policy, project, _example(each), write) for each in (pattern, pattern.replace("**/", "")))


def _example(pattern: str) -> str:
    name = _WILDCARD.sub(lambda found: found["escaped"] or found["first"] or "x", pattern)
    return name.lstrip("/") + ("x" if pattern.endswith("/") else "")


def _is_granted(policy: Policy, project: Path, name: str, write: bool) -> bool:
    path = str(project.resolve() / name)
    grant = policy.files.grant_for(path)
    if not grant or (write and not grant.write):
        return False
    return not policy.files.denial_for(path, "write" if write else "read", False)


def _anchored(pattern: str, project: Path, folder: Path) -> list[str]:
    """A pattern that is relative to `folder`, as the project's policy spells it. Nothing, if it lies outside."""
    if folder == project and ".." not in pattern.split("/"):
        return [pattern]
    is_at_any_depth = "/" not in pattern.rstrip("/")
    top = out_of_git.escaped(str(project))
    path = os.path.normpath(f"{out_of_git.escaped(str(folder))}/{'**/' if is_at_any_depth else ''}{pattern}")
    return [path.removeprefix(top) + ("/" if pattern.endswith("/") else "")] if path.startswith(f"{top}/") else []


def _may_match_in(folder: Path, spelt: str) -> bool:
    """Whether it is absolute, or what comes before its first wildcard is there."""
    if spelt.startswith(("//", "~/")):
        return True
    return os.path.lexists(folder / re.split(r"[^/]*[*?[]", spelt)[0].lstrip("/"))


def _pattern(spelt: str, project: Path, folder: Path) -> list[str]:
    """Claude Code's spelling of paths in ours, when it starts in `folder`. Nothing, if they lie outside the project."""
    if not spelt.startswith(("//", "~/")):
        return _anchored(spelt.removeprefix(".") if spelt.startswith("./") else spelt, project, folder)
    path = spelt.removeprefix("/")
    host = hosts.holding(project)
    if path.startswith("~/"):
        path = f"{host.home if host else Path.home()}{path[1:]}"
    elif isinstance(host, hosts.Windows) and re.match(r"/[A-Za-z]/", path):  # its spelling of a drive
        path = host.path(f"{path[1]}:{path[2:]}")
    above, anywhere, rest = path.partition("/**")
    if anywhere and project.is_relative_to(above or "/"):
        return [f"**{rest}"]
    return [path.removeprefix(str(project))] if path.startswith(f"{project}/") else []


def _add_command(rules: OwnRules, spelt: str, effect: str) -> None:
    command = re.split(r"[:*]", spelt)[0].strip()
    if command and rules.commands.get(command) != "deny":
        rules.commands[command] = effect


def _add_claude(rules: OwnRules, project: Path, folder: Path) -> None:
    for path in (source.path for source in in_effect.sources(clients.CLAUDE_CODE, folder)):
        document = files.document(path)
        # A relative rule of a file further up follows the client into each subfolder, and in most it names nothing.
        is_inherited = folder != project and not path.is_relative_to(folder)
        for effect in ("deny", "ask"):
            for rule in filter(None, map(_RULE.fullmatch, map(str, list_at(document, ("permissions", effect))))):
                if rule["tool"] == "Bash":
                    _add_command(rules, rule["what"], effect)
                elif is_inherited and not _may_match_in(folder, rule["what"]):
                    continue
                elif rule["tool"] == "Read":
                    rules.hide += _pattern(rule["what"], project, folder)
                elif rule["tool"] in ("Edit", "Write"):
                    rules.protect += _pattern(rule["what"], project, folder)
        if list_at(document, ("hooks", "PreToolUse")):
            rules.unread.append("your PreToolUse hooks")


def _add_gemini(rules: OwnRules, project: Path, folder: Path) -> None:
    if (ignored := folder / ".geminiignore").is_file():
        for line in map(str.strip, files.read(ignored).removeprefix("\ufeff").splitlines()):
            if line and not line.startswith(("#", "!")):
                rules.hide += _anchored(line, project, folder)
    for path in clients.files_of(clients.GEMINI, folder, hosts.holding(folder)):
        document = files.document(path)
        for rule in filter(None, map(_RULE.fullmatch, map(str, list_at(document, ("tools", "exclude"))))):
            _add_command(rules, rule["what"], "deny")
        rules.unread += map(str, path.parent.glob("policies/*.toml"))
        if list_at(document, ("hooks", "BeforeTool")):
            rules.unread.append("your BeforeTool hooks")


def _add_codex(rules: OwnRules, project: Path, folder: Path) -> None:
    for path in (source.path for source in in_effect.sources(clients.CODEX, folder)):
        rules.unread += map(str, path.parent.glob("rules/*.rules"))
        if "permissions" in files.document(path):
            rules.unread.append(str(path))


def own_rules(client: clients.Client, project: Path, folder: Path) -> OwnRules:
    """Those that hold when it starts in the project or in `folder`. Paths are relative to the project."""
    add = {clients.CLAUDE_CODE: _add_claude, clients.GEMINI: _add_gemini, clients.CODEX: _add_codex}[client]
    rules = OwnRules()
    for start in dict.fromkeys((project, folder)):
        add(rules, project, start)
    return rules
