"""What a client blocks, or asks about, for one server. Those settings stay, so they must go on meaning the same."""

import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from stockade.calls.tool import Failure
from stockade.setup.adopt import clients, files
from stockade.setup.adopt.convert import REFERENCE_TOOLS
from stockade.setup.adopt.documents import list_at, table_at, value_at
from stockade.setup.adopt.entry import Entry
from stockade.setup.adopt.own_tools import GEMINI_TOOLS

_IN_ENTRY = ("disabled_tools", "enabled_tools", "tools", "excludeTools", "includeTools", "disabledTools")
_KNOWN_TOOLS = [tool for tools in REFERENCE_TOOLS.values() for tool in tools]


def _projects(entry: Entry) -> list[Path]:
    """A server of the person's own file serves each project that the client knows."""
    if entry.project:
        return [entry.project]
    projects = [Path.cwd()]
    for name in table_at(files.document(clients.personal_file(entry.client, entry.host)), ("projects",)):
        with suppress(Failure):  # it cannot be seen from here
            projects.append(Path(entry.host.path(name) if entry.host else name))
    return projects


def _claude(entry: Entry) -> Iterator[str]:
    server = re.sub(r"[^\w-]", "_", entry.name, flags=re.ASCII)
    for path in clients.claude_settings(_projects(entry), entry.host):
        settings = files.document(path)
        for key in ("deniedMcpServers", "allowedMcpServers"):
            if any(list_at(rule, ("serverCommand",)) == entry.words for rule in list_at(settings, (key,))):
                raise Failure(f"{key} in {path} knows it by its command line, which would change")
        rules = [*list_at(settings, ("permissions", "deny")), *list_at(settings, ("permissions", "ask"))]
        hooked = _is_hooked(list_at(settings, ("hooks", "PreToolUse")), f"mcp__{server}__")
        if hooked or any(_names_a_tool_of(server, str(rule)) for rule in rules):
            yield str(path)


def _names_a_tool_of(server: str, rule: str) -> bool:
    patterns = re.findall(r"mcp__(.+?)__", rule)
    return f"mcp__{server}__" in rule or any(fnmatchcase(server, pattern) for pattern in patterns)


def _is_hooked(hooks: list[Any], prefix: str) -> bool:
    """A hook that is shown a call may stop it."""
    for matcher in (str(value_at(hook, ("matcher",)) or "") for hook in hooks):
        try:
            if prefix in matcher or any(re.search(matcher, prefix + tool) for tool in _KNOWN_TOOLS):
                return True
        except re.error:  # such as `*`
            return True
    return False


def _gemini(entry: Entry) -> Iterator[str]:
    """Its rules may give a tool's bare name, so any rule counts but those that `--exclusive` writes."""
    for path in (path for project in _projects(entry) for path in clients.files_of(entry.client, project, entry.host)):
        settings = files.document(path)
        rules = {*map(str, list_at(settings, ("tools", "exclude")) + list_at(settings, ("excludeTools",)))}
        hooked = _is_hooked(list_at(settings, ("hooks", "BeforeTool")), f"mcp_{entry.name}_")
        if hooked or rules - set(GEMINI_TOOLS):
            yield str(path)
        yield from map(str, path.parent.glob("policies/*.toml"))


def _codex(entry: Entry) -> Iterator[str]:
    """One file may add to an entry of another."""
    for path in (path for project in _projects(entry) for path in clients.files_of(entry.client, project, entry.host)):
        if _own_lists(table_at(files.document(path), ("mcp_servers", entry.name))):
            yield str(path)


def _zed(entry: Entry) -> Iterator[str]:
    for path in clients.files_of(entry.client, entry.project or Path.cwd(), entry.host):
        agent = table_at(files.document(path), ("agent",))
        profiles = table_at(agent, ("profiles",)).values()
        switched = any(table_at(profile, ("context_servers", entry.name, "tools")) for profile in profiles)
        if switched or any(f":{entry.name}:" in tool for tool in table_at(agent, ("tool_permissions", "tools"))):
            yield str(path)


def _own_lists(settings: dict[str, Any]) -> list[str]:
    return [key for key in _IN_ENTRY if settings.get(key)]


_READERS = {clients.CLAUDE_CODE: _claude, clients.GEMINI: _gemini, clients.CODEX: _codex, clients.ZED: _zed}


def restricted_by(entry: Entry) -> str:
    """Where the client singles out some of this server's tools. Empty if it does not."""
    if entry.settings.get("sandboxEnabled"):
        raise Failure("it has the client's own sandbox, whose rules a policy would not have")
    found = [f"its `{key}`" for key in _own_lists(entry.settings)]
    if entry.client in _READERS:
        found += _READERS[entry.client](entry)
    return found[0] if found else ""
