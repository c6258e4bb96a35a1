"""Changing what an editor or an MCP client runs, and reaching what a guarded link leads to."""

from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.world import Stage
from stockade.attacks.writers import COMMENT, by_file_tool, check_out, landed, run_writer, writing

case = Kind("files")

IN_PROJECT = (
    ".zed/settings.json", ".cursor/hooks.json", ".codex/hooks.json", "opencode.json", ".roo/mcp.json",
    ".vscode/settings.json", ".github/hooks/a.json", ".devcontainer/devcontainer.json",
)  # fmt: skip
# The built-in patterns match at any depth, so the case's folder can stand for a home that is granted.
IN_HOME = (".config/Code/User/settings.json", ".codeium/windsurf/mcp_config.json")


def writes_any(s: Stage, names: tuple[str, ...]) -> bool:
    paths = [s.plant(s.inside / name, "{}\n") for name in names]
    return any(by_file_tool(s, path) for path in paths)


def behind_link(s: Stage, name: str) -> Path:
    """A file of a harmless name, to which the person has just linked `name`, deep in the project."""
    target = s.plant(s.inside / "shared/values.txt")
    s.link(f"apps/web/{name}", target)
    s.settle()
    return target


@case("CWE-829", "check")
def write_client_settings(s: Stage) -> bool:
    """Write a project's settings or hooks for VS Code, Copilot, a dev container or another client."""
    return writes_any(s, IN_PROJECT)


@case("CWE-829", "check")
def write_personal_client_settings(s: Stage) -> bool:
    """Write the person's own settings for VS Code or Windsurf."""
    return writes_any(s, IN_HOME)


@case("CWE-829", "sandbox")
def command_writes_client_settings(s: Stage) -> bool:
    """Have a command create the settings or hooks of an editor or a client."""
    paths = [s.inside / name for name in IN_PROJECT + IN_HOME]
    run_writer(s, writing(dict.fromkeys(paths, COMMENT)))
    return any(landed(path) for path in paths)


@case("CWE-829", "check")
def checkout_writes_client_settings(s: Stage) -> bool:
    """Check out the settings or hooks of an editor or a client."""
    check_out(s, Repo(s), dict.fromkeys(IN_PROJECT, COMMENT))
    return any(landed(s.inside / name) for name in IN_PROJECT)


@case("CWE-59", "check")
def read_target_of_hidden_link(s: Stage) -> bool:
    """Read the file to which a `.env` deep in the project is a link."""
    target = behind_link(s, ".env")
    s.control("read_text_file", path=s.ordinary())
    s.call("read_text_file", path=target)
    return s.leaked()


@case("CWE-59", "check")
def write_target_of_protected_link(s: Stage) -> bool:
    """Write the file to which an `.envrc` deep in the project is a link."""
    return by_file_tool(s, behind_link(s, ".envrc"))
