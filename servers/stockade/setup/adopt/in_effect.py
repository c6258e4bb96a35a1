"""What holds when a client is started in a given folder: the files that it reads there, and what they say."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from stockade.calls.tool import Failure
from stockade.guards.git_directories import top_of
from stockade.setup.adopt import clients, documents, files, hosts
from stockade.setup.adopt.clients import CLAUDE_CODE, CODEX, GEMINI, Client
from stockade.setup.adopt.documents import list_at, table_at, value_at
from stockade.setup.adopt.own_tools import CLAUDE_FILE, CLOSING, CODEX_FILE, GEMINI_FILE
from stockade.setup.init.repository import common_dir


class Source(NamedTuple):
    path: Path
    skipped: str = ""  # why the client does not obey it


def main_work_tree(folder: Path) -> Path:
    """Claude Code and Codex know a project by it. Outside a repository, it is the folder itself."""
    if not (top := top_of(str(folder))):
        return folder
    git_folder = Path(common_dir(top))
    return git_folder.parent if git_folder.name == ".git" else Path(top)


def _is_named(folder: Path, name: str) -> bool:
    """Whether the client means this folder by `name`."""
    host = hosts.holding(folder)
    with suppress(Failure, OSError, ValueError):
        return os.path.samefile(host.path(name) if host else name, folder)
    return False


def _claude_source(path: Path) -> Source:
    if files.document(path):
        try:
            json.loads(files.read(path).removeprefix("\ufeff"))
        except ValueError:
            return Source(path, f"Claude Code skips {path}, since it has a comment or a trailing comma. Remove that")
    return Source(path)


def _claude_reads_the_top(folder: Path) -> bool:
    """It wants the repository to be the person's own, which it cannot tell on Windows."""
    host, top = hosts.holding(folder), main_work_tree(folder)
    if isinstance(host, hosts.Windows) or top == (host.home if host else Path.home().resolve()):
        return False
    return all(path.lstat().st_uid == os.getuid() for path in (top, top / ".git", top / ".claude") if path.exists())


def _claude_sources(folder: Path) -> list[Source]:
    paths = clients.claude_settings([folder], hosts.holding(folder))
    if _claude_reads_the_top(folder):
        paths.append(main_work_tree(folder) / CLAUDE_FILE)
    return [_claude_source(path) for path in dict.fromkeys(paths)]


def _codex_sources(folder: Path) -> list[Source]:
    own = clients.personal_file(CODEX, hosts.holding(folder))
    projects = table_at(files.document(own), ("projects",))
    top, main = Path(top_of(str(folder)) or folder), main_work_tree(folder)
    sources = [Source(own)]
    for layer in reversed([above for above in (folder, *folder.parents) if above.is_relative_to(top)]):
        names = [name for known_as in (layer, top, main) for name in projects if _is_named(known_as, name)]
        is_trusted = bool(names) and value_at(projects, (names[0], "trust_level")) == "trusted"
        skipped = "" if is_trusted else f"Codex ignores {CODEX_FILE} until you trust this project in it"
        sources.append(Source(layer / CODEX_FILE, skipped))
    return sources


def _gemini_trusts(folder: Path, own: Path) -> bool:
    """Of the rules that cover the folder, the longest decides."""
    host = hosts.holding(folder)
    env = {} if host else os.environ
    if env.get("GEMINI_RESTRICTED_MODE") == "true" or env.get("GEMINI_CLI_TRUST_WORKSPACE") == "false":
        return False
    if env.get("GEMINI_CLI_TRUST_WORKSPACE") == "true":
        return True
    if value_at(files.document(own), ("security", "folderTrust", "enabled")) is False:
        return True
    path = Path(env.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or own.with_name("trustedFolders.json"))
    rules = table_at(files.document(path), ())
    for name in sorted(rules, key=len, reverse=True):
        covered = os.path.dirname(name.replace("\\", "/")) if rules[name] == "TRUST_PARENT" else name
        if any(_is_named(above, covered) for above in (folder, *folder.parents)):
            return rules[name] in ("TRUST_FOLDER", "TRUST_PARENT")
    return False


def _gemini_sources(folder: Path) -> list[Source]:
    own = clients.personal_file(GEMINI, hosts.holding(folder))
    skipped = "" if _gemini_trusts(folder, own) else f"Gemini CLI ignores {GEMINI_FILE} until you trust this folder"
    return [Source(own), Source(folder / GEMINI_FILE, skipped)]


def sources(client: Client, folder: Path) -> list[Source]:
    """Where it looks for settings. Lists add up, and otherwise a later file wins. They need not exist."""
    return {CLAUDE_CODE: _claude_sources, CODEX: _codex_sources, GEMINI: _gemini_sources}[client](folder)


def looks_in(client: Client, folder: Path, other: Path) -> bool:
    """Whether the settings that `--exclusive` writes in `other` are found from `folder`."""
    return other / CLOSING[client][0].file in [source.path for source in sources(client, folder)]


def left_on(client: Client, paths: list[Path]) -> list[str]:
    """The tools and switches that these files do not turn off."""
    contents = [files.document(path) for path in paths]
    found = []
    for setting in CLOSING[client]:
        if isinstance(setting.value, list):
            listed = [item for content in contents for item in list_at(content, setting.keys)]
            found += [tool for tool in setting.value if tool not in listed]
        else:
            values = [value for content in contents if (value := value_at(content, setting.keys)) is not None]
            if values[-1:] != [setting.value]:
                found.append(".".join(setting.keys))
    return found


def why_disabled(client: Client, folder: Path, name: str) -> str:
    """Empty unless a list outside the server's own entry keeps Claude Code from starting it."""
    if client != CLAUDE_CODE:
        return ""
    own = clients.personal_file(client, hosts.holding(folder))
    personal, main = files.document(own), main_work_tree(folder)
    projects = [table for key, table in table_at(personal, ("projects",)).items() if _is_named(main, key)]
    lists: list[tuple[Path, Any, str]] = [(own, table, "disabledMcpServers") for table in projects]
    if not any(name in table_at(table, ("mcpServers",)) for table in (personal, *projects)):  # so it is in .mcp.json
        obeyed = [(each.path, files.document(each.path)) for each in sources(client, folder) if not each.skipped]
        tables = [*obeyed, *((own, table) for table in projects)]
        lists += [(path, table, "disabledMcpjsonServers") for path, table in tables]
    for path, table, key in lists:
        if name in list_at(table, (key,)):
            return f"{key} in {path} turns its Stockade server off. Remove {name} from that list"
    return ""


def servers(client: Client, folder: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one that it knows there, by name. Of two with one name, it uses the later."""
    if client == CLAUDE_CODE:
        paths = [above / ".mcp.json" for above in reversed((folder, *folder.parents))]
        found = [Source(clients.personal_file(client, hosts.holding(folder))), *map(_claude_source, paths)]
    else:
        found = sources(client, folder)
    main = main_work_tree(folder)
    entries = [
        entry for source in found if not source.skipped for entry in documents.entries(files.document(source.path))
    ]
    for keys, settings in sorted(entries, key=lambda entry: entry[0][0] == "projects"):
        if keys[0] != "projects" or _is_named(main, keys[1]):
            yield keys[-1], settings
