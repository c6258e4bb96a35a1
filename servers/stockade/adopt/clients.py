"""Where the clients keep their configuration, and where each restricts its own tools."""

import os
from dataclasses import dataclass
from pathlib import Path

OWN_TOOLS = {
    "Claude Code": "permissions.deny in .claude/settings.json",
    "Claude Desktop": "Settings, under extensions and connectors",
    "Cursor": "the agent's auto-run and sandbox settings",
    "VS Code": "the chat's tool picker and the chat.tools settings",
    "Codex": "sandbox_mode and approval_policy in config.toml",
    "Gemini CLI": "tools.exclude in settings.json",
}
_IN_PROJECT = {
    ".cursor/mcp.json": "Cursor",
    ".vscode/mcp.json": "VS Code",
    ".codex/config.toml": "Codex",
    ".gemini/settings.json": "Gemini CLI",
    ".mcp.json": "Claude Code",
}


@dataclass(frozen=True)
class Place:
    path: Path
    client: str
    project: Path | None = None  # where the client starts its servers, if that is known


def _personal() -> list[Place]:
    home = Path.home()
    config = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config")
    return [
        Place(home / ".claude.json", "Claude Code"),
        Place(config / "Claude/claude_desktop_config.json", "Claude Desktop"),
        Place(home / ".cursor/mcp.json", "Cursor"),
        Place(config / "Code/User/mcp.json", "VS Code"),
        Place(config / "Code/User/settings.json", "VS Code"),
        Place(Path(os.environ.get("CODEX_HOME") or home / ".codex") / "config.toml", "Codex"),
        Place(home / ".gemini/settings.json", "Gemini CLI"),
    ]


def place_of(path: Path) -> Place:
    for place in _personal():
        if place.path == path:
            return place
    for name, client in _IN_PROJECT.items():
        if str(path).endswith(f"/{name}"):
            return Place(path, client, path.parents[name.count("/")])
    return Place(path, "Claude Desktop" if "claude_desktop" in path.name else "")


def found() -> list[Place]:
    paths = [Path.cwd() / name for name in _IN_PROJECT]
    paths += [place.path for place in _personal()]
    return [place_of(path) for path in dict.fromkeys(paths) if path.is_file()]
