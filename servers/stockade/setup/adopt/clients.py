"""The clients: where each keeps its configuration, and how it reads it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from stockade.setup.adopt import hosts
from stockade.setup.adopt.hosts import Host, Windows

_BRACED = re.compile(r"\$\{(?:env:)?(?P<name>[^}]*?)(?::-(?P<default>[^}]*))?\}")
_BRACED_OR_BARE = re.compile(r"\$(?P<brace>\{)?(?P<name>\w+)(?(brace)(?::-(?P<default>[^}]*))?\})")
_NONE = re.compile(r"(?!)")


@dataclass(frozen=True)
class Client:
    name: str
    own_tools: str  # where it restricts its own shell and file tools
    variable: re.Pattern[str]  # what it fills in
    starts_in_project: bool = True  # a server of the person's own file, too
    hidden_switches: bool = False  # whether it can turn a tool off where we cannot read it


CLAUDE_CODE = Client("Claude Code", "`stockade adopt --exclusive`", _BRACED)
CODEX = Client("Codex", "`stockade adopt --exclusive`", _NONE)
GEMINI = Client("Gemini CLI", "`stockade adopt --exclusive`", _BRACED_OR_BARE)
DESKTOP = Client(
    "Claude Desktop", "Settings, under extensions and connectors", _NONE, starts_in_project=False, hidden_switches=True
)
CURSOR = Client(
    "Cursor", "the agent's auto-run and sandbox settings", _BRACED, starts_in_project=False, hidden_switches=True
)
VS_CODE = Client("VS Code", "the chat's tool picker and the chat.tools settings", _BRACED, hidden_switches=True)
ZED = Client("Zed", "the tools of a profile under agent.profiles", _NONE)
WINDSURF = Client("Windsurf", "Cascade's terminal and auto-execution settings", _BRACED, starts_in_project=False)
UNKNOWN = Client("", "", _BRACED)
ALL = (CLAUDE_CODE, DESKTOP, CURSOR, VS_CODE, CODEX, GEMINI, ZED, WINDSURF)

# Gemini CLI keeps each variable with AUTH in its name from a server, unless the entry names it.
GEMINI_SSH_AGENT = {"SSH_AUTH_SOCK": "${SSH_AUTH_SOCK:-}"}

_IN_PROJECT = {
    ".cursor/mcp.json": CURSOR,
    ".vscode/mcp.json": VS_CODE,
    ".codex/config.toml": CODEX,
    ".gemini/settings.json": GEMINI,
    ".zed/settings.json": ZED,
    ".mcp.json": CLAUDE_CODE,
}
_BY_NAME = {
    "claude_desktop": DESKTOP,
    ".claude.json": CLAUDE_CODE,
    "mcp_config.json": WINDSURF,
    ".toml": CODEX,
}


@dataclass(frozen=True)
class Place:
    path: Path
    client: Client
    project: Path | None = None  # where the client starts its servers, if that is known

    @property
    def host(self) -> Host | None:
        return hosts.holding(self.path)


def _folder(variable: str, usual: str, host: Host | None) -> Path:
    """The host's variables cannot be seen from here."""
    return host.home / usual if host else Path(os.environ.get(variable) or Path.home() / usual)


def claude_settings(projects: list[Path], host: Host | None) -> list[Path]:
    """Where Claude Code keeps its permissions and hooks."""
    managed = [] if host else [Path("/etc/claude-code/managed-settings.json")]
    paths = [*managed, _folder("CLAUDE_CONFIG_DIR", ".claude", host) / "settings.json"]
    return paths + [project / f".claude/settings{part}.json" for project in projects for part in ("", ".local")]


def _vs_code(config: Path, home: Path) -> list[Path]:
    """Its editions, each with its profiles, and the server that it installs on a remote machine."""
    servers = [home / name / "data" for name in (".vscode-server", ".vscode-server-insiders")]
    users = [folder / "User" for folder in (config / "Code", config / "Code - Insiders", config / "VSCodium", *servers)]
    profiles = [profile for user in users for profile in (user, *sorted(user.glob("profiles/*")))]
    paths = [profile / name for profile in profiles for name in ("mcp.json", "settings.json")]
    return paths + [server / "Machine/settings.json" for server in servers]


def _personal(host: Host | None) -> list[Place]:
    home = host.home if host else Path.home()
    config = _folder("XDG_CONFIG_HOME", ".config", host)
    app_data = host.app_data if host else config
    # Windows gives an app from its store a folder of its own.
    desktop = [app_data, *sorted(home.glob("AppData/Local/Packages/Claude_*/LocalCache/Roaming"))]
    return [
        Place(_folder("CLAUDE_CONFIG_DIR", "", host) / ".claude.json", CLAUDE_CODE),
        *(Place(folder / "Claude/claude_desktop_config.json", DESKTOP) for folder in desktop),
        Place(home / ".cursor/mcp.json", CURSOR),
        *(Place(path, VS_CODE) for path in _vs_code(app_data, home)),
        Place(_folder("CODEX_HOME", ".codex", host) / "config.toml", CODEX),
        Place(_folder("GEMINI_CLI_HOME", "", host) / ".gemini/settings.json", GEMINI),
        Place((app_data / "Zed" if isinstance(host, Windows) else config / "zed") / "settings.json", ZED),
        Place(home / ".codeium/windsurf/mcp_config.json", WINDSURF),
    ]


def personal() -> list[Place]:
    host = hosts.current()
    return _personal(None) + (_personal(host) if host else [])


def personal_file(client: Client, host: Host | None) -> Path:
    return next(place.path for place in _personal(host) if place.client == client)


def files_of(client: Client, project: Path, host: Host | None) -> list[Path]:
    """Where it finds its servers, the person's files first. They need not exist."""
    own = [place.path for place in _personal(host) if place.client == client]
    return own + [project / name for name, reader in _IN_PROJECT.items() if reader == client]


def place_of(path: Path) -> Place:
    for place in personal():
        if place.path == path:
            return place
    for name, client in _IN_PROJECT.items():
        if str(path).endswith(f"/{name}"):
            return Place(path, client, path.parents[name.count("/")])
    return Place(path, next((client for part, client in _BY_NAME.items() if part in path.name), UNKNOWN))


def found() -> list[Place]:
    paths = [Path.cwd() / name for name in _IN_PROJECT]
    paths += [place.path for place in personal()]
    return [place_of(path) for path in dict.fromkeys(paths) if os.path.isfile(path)]
