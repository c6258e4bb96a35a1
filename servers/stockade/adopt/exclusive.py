"""Making Stockade a client's only way to a project's files and to programs, as far as its settings allow."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from stockade.adopt import clients, documents, files, hosts
from stockade.adopt.clients import CLAUDE_CODE, CODEX, GEMINI, Client
from stockade.adopt.documents import Keys, list_at, table_at, value_at
from stockade.adopt.entry import is_off, is_ours
from stockade.adopt.own_rules import is_open, own_rules
from stockade.calls.tool import Failure
from stockade_policy.policy import Policy

SERVER = "stockade"
PROGRAMS = {CLAUDE_CODE: "claude", CODEX: "codex", GEMINI: "gemini"}

# A client runs the hooks that are declared in these, or reads the files that they name.
OBEYED = {
    ".claude/": CLAUDE_CODE,
    "CLAUDE.md": CLAUDE_CODE,
    "CLAUDE.local.md": CLAUDE_CODE,
    ".codex/": CODEX,
    ".gemini/": GEMINI,
    "GEMINI.md": GEMINI,
}


class Setting(NamedTuple):
    file: str  # in the project
    keys: Keys
    value: Any  # a list adds to the one that is there


_CLOSING = {
    CLAUDE_CODE: [Setting(".claude/settings.json", ("permissions", "deny"), list(clients.CLAUDE_TOOLS))],
    CODEX: [
        Setting(".codex/config.toml", ("sandbox_mode",), "read-only"),
        Setting(".codex/config.toml", ("features", "shell_tool"), False),
        Setting(".codex/config.toml", ("features", "unified_exec"), False),
        Setting(".codex/config.toml", ("features", "view_image"), False),
    ],
    GEMINI: [Setting(".gemini/settings.json", ("tools", "exclude"), list(clients.GEMINI_TOOLS))],
}
_ALWAYS_OPEN = {
    CLAUDE_CODE: "WebFetch and WebSearch, your own hooks and plug-ins, and files that you mention with @",
    CODEX: "web search, apply_patch (which must ask before it writes), and all that a command-line option turns on",
    GEMINI: "web_fetch and google_web_search, your own hooks and extensions, and files that you mention with @",
}


def policy_path(project: Path) -> Path:
    return project / ".stockade/policy.yaml"


def in_use(project: Path) -> list[Client]:
    return [
        client
        for client, program in PROGRAMS.items()
        if shutil.which(program)
        or any(
            path.exists()
            for path in (*clients.files_of(client, project, hosts.holding(project)), *files_of(client, project))
        )
    ]


def files_of(client: Client, project: Path) -> list[Path]:
    """Those that `--exclusive` writes."""
    return list(dict.fromkeys(project / setting.file for setting in settings_for(client, project, [SERVER])))


def settings_for(client: Client, project: Path, command: list[str]) -> list[Setting]:
    server: dict[str, Any] = {
        "command": command[0],
        "args": [*command[1:], "serve", "--policy", str(policy_path(project))],
    }
    if client == CLAUDE_CODE:
        adding = [
            Setting(".mcp.json", ("mcpServers", SERVER), server),
            Setting(".claude/settings.json", ("enabledMcpjsonServers",), [SERVER]),
        ]
    elif client == CODEX:
        # Left to itself, it passes few variables on, gives a call a minute, and starts before a server is ready.
        server |= {"env_vars": ["SSH_AUTH_SOCK", "XDG_CONFIG_HOME", "XDG_STATE_HOME"]}
        server |= {"tool_timeout_sec": 900, "required": True}
        adding = [Setting(".codex/config.toml", ("mcp_servers", SERVER), server)]
    else:
        adding = [Setting(".gemini/settings.json", ("mcpServers", SERVER), server)]
    return adding + _CLOSING[client]


def carried_over(client: Client, project: Path, policy: Policy) -> list[Setting]:
    """The client's rules on commands, for our tools that do the same. Its rules on paths must be in the policy."""
    rules = own_rules(client, project)
    if missing := rules.missing_from(policy, project):
        raise Failure(
            f"its settings keep it from files that the policy grants. Add {' and '.join(missing)} "
            f"under `files` in {policy_path(project)}, and run this again"
        )
    settings = []
    for effect in ("deny", "ask"):
        tools = rules.tools(effect, policy)
        if tools and client == CLAUDE_CODE:
            names = [f"mcp__{SERVER}__{tool}" for tool in tools]
            settings.append(Setting(".claude/settings.json", ("permissions", effect), names))
        elif tools and effect == "deny":  # it asks about every other tool of a server
            settings.append(Setting(".gemini/settings.json", ("mcpServers", SERVER, "excludeTools"), tools))
    return settings


def _holds(setting: Setting, document: Any) -> bool:
    value = value_at(document, setting.keys)
    if isinstance(setting.value, dict):
        return isinstance(value, dict) and is_ours(value)
    if isinstance(setting.value, list):
        return all(item in list_at(document, setting.keys) for item in setting.value)
    return bool(value == setting.value)


def applied(text: str | None, toml: bool, settings: list[Setting]) -> tuple[str, list[Setting]]:
    """The new text, and the settings that were missing."""
    new = text or ""
    document = documents.read(new, toml)
    missing = [setting for setting in settings if not _holds(setting, document)]
    for setting in missing:
        _check_room(document, setting)
        value = setting.value
        if isinstance(value, list):
            present = list_at(documents.read(new, toml), setting.keys)
            value = present + [item for item in value if item not in present]
        new = documents.put(new, toml, setting.keys, value)
    if text is None and not toml:
        new = json.dumps(json.loads(new), indent=2, ensure_ascii=False) + "\n"
    return new, missing


def _check_room(document: Any, setting: Setting) -> None:
    """Nothing of the person's is written over, but for a switch."""
    for length in range(len(setting.keys) + 1):
        keys = setting.keys[:length]
        value = value_at(document, keys)
        wanted = type(setting.value) if keys == setting.keys else dict
        if value is not None and not isinstance(value, wanted):
            raise Failure(f"`{'.'.join(keys) or 'the file'}` holds something unexpected. Mend it, and run this again")
    if isinstance(setting.value, dict) and value_at(document, setting.keys) is not None:
        raise Failure(f"another server is named {SERVER}. Rename it, and run this again")


def _codex_trusts(project: Path) -> bool:
    projects = table_at(files.document(clients.personal_file(CODEX, hosts.holding(project))), ("projects",))
    return bool(value_at(projects, (str(project), "trust_level")) == "trusted")


def why_not_closed(client: Client, project: Path) -> str:
    """Empty if the client's own shell and file tools are off."""
    if not all(_holds(setting, files.document(project / setting.file)) for setting in _CLOSING[client]):
        return "`stockade adopt --exclusive` turns them off"
    if client == CODEX and not _codex_trusts(project):
        return "Codex ignores .codex/config.toml until you trust this project in it"
    return ""


def _bare_servers(client: Client, project: Path) -> Iterator[str]:
    for path in clients.files_of(client, project, hosts.holding(project)):
        for keys, settings in documents.entries(files.document(path)):
            applies = keys[0] != "projects" or keys[1] == str(project)
            if applies and not is_ours(settings) and not is_off(settings):
                yield keys[-1]


def still_open(client: Client, project: Path, policy: Policy | None) -> Iterator[str]:
    yield _ALWAYS_OPEN[client]
    if client == GEMINI:
        yield "all its tools, in a folder that it does not trust"
    if servers := ", ".join(dict.fromkeys(_bare_servers(client, project))):
        yield f"servers that are not in a sandbox: {servers}"
    if unread := ", ".join(dict.fromkeys(own_rules(client, project).unread)):
        yield f"whatever {unread} kept its own tools from: put that in the policy"
    obeyed = [name for name, reader in OBEYED.items() if reader == client]
    if policy and (writable := [name for name in obeyed if is_open(policy, project, name, write=True)]):
        yield f"{', '.join(writable)}, which it obeys and the model can write: add them to files.protect"
