"""The rules that a client has for its own tools. Under `--exclusive`, ours do that work, and must not do more."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from stockade.adopt import clients, files, hosts
from stockade.adopt.documents import list_at
from stockade.registry import SERVICES
from stockade_policy.policy import Policy

_RULE = re.compile(r"(?P<tool>\w+)\((?P<what>.+)\)")
_FILE_TOOLS = {"rm": "delete_file", "mv": "move_file", "cp": "copy_file", "mkdir": "create_directory"}


@dataclass
class OwnRules:
    hide: list[str] = field(default_factory=list)
    protect: list[str] = field(default_factory=list)
    commands: dict[str, str] = field(default_factory=dict)  # how one starts, and `deny` or `ask`
    unread: list[str] = field(default_factory=list)  # files with rules that are not carried over

    def missing_from(self, policy: Policy, project: Path) -> list[str]:
        """The lines that the policy's `files` lacks."""
        hide = [pattern for pattern in self.hide if is_open(policy, project, pattern, write=False)]
        protect = [pattern for pattern in self.protect if is_open(policy, project, pattern, write=True)]
        return [f"{key}: {patterns}" for key, patterns in (("hide", hide), ("protect", protect)) if patterns]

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
                found += [tool for tool in SERVICES["git"].tools if tool.startswith(start)]
        return list(dict.fromkeys(found))


def is_open(policy: Policy, project: Path, pattern: str, *, write: bool) -> bool:
    """Tried with one path that the pattern matches."""
    example = re.sub(r"\*+|\?", "x", pattern).lstrip("/") + ("x" if pattern.endswith("/") else "")
    path = str(project.resolve() / example)
    grant = policy.files.grant_for(path)
    if not grant or (write and not grant.write):
        return False
    return not policy.files.denial_for(path, "write" if write else "read", False)


def _pattern(spelt: str, project: Path) -> list[str]:
    """Claude Code's spelling of paths in ours. Nothing, if they lie outside the project."""
    if not spelt.startswith(("//", "~/")):
        return [spelt.removeprefix(".") if spelt.startswith("./") else spelt]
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
    if command := re.split(r"[:*]", spelt)[0].strip():
        rules.commands.setdefault(command, effect)


def _claude(project: Path) -> OwnRules:
    rules = OwnRules()
    documents = [files.document(path) for path in clients.claude_settings([project], hosts.holding(project))]
    for effect in ("deny", "ask"):
        texts = [str(text) for document in documents for text in list_at(document, ("permissions", effect))]
        for rule in filter(None, map(_RULE.fullmatch, texts)):
            if rule["tool"] == "Read":
                rules.hide += _pattern(rule["what"], project)
            elif rule["tool"] in ("Edit", "Write"):
                rules.protect += _pattern(rule["what"], project)
            elif rule["tool"] == "Bash":
                _add_command(rules, rule["what"], effect)
    if any(list_at(document, ("hooks", "PreToolUse")) for document in documents):
        rules.unread.append("your PreToolUse hooks")
    return rules


def _gemini(project: Path) -> OwnRules:
    rules = OwnRules()
    if (ignored := project / ".geminiignore").is_file():
        lines = (line.strip() for line in files.read(ignored).removeprefix("\ufeff").splitlines())
        rules.hide = [line for line in lines if line and not line.startswith(("#", "!"))]
    for path in clients.files_of(clients.GEMINI, project, hosts.holding(project)):
        document = files.document(path)
        for rule in filter(None, map(_RULE.fullmatch, map(str, list_at(document, ("tools", "exclude"))))):
            _add_command(rules, rule["what"], "deny")
        rules.unread += map(str, path.parent.glob("policies/*.toml"))
        if list_at(document, ("hooks", "BeforeTool")):
            rules.unread.append("your BeforeTool hooks")
    return rules


def _codex(project: Path) -> OwnRules:
    paths = clients.files_of(clients.CODEX, project, hosts.holding(project))
    unread = [str(rules) for path in paths for rules in path.parent.glob("rules/*.rules")]
    return OwnRules(unread=unread + [str(path) for path in paths if "permissions" in files.document(path)])


def own_rules(client: clients.Client, project: Path) -> OwnRules:
    return {clients.CLAUDE_CODE: _claude, clients.GEMINI: _gemini, clients.CODEX: _codex}[client](project)
