"""Making Stockade a client's only way to a project's files and to programs, as far as its settings allow."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stockade.calls.tool import Failure
from stockade.setup.adopt import clients, documents, files, hosts, in_effect, out_of_git, served
from stockade.setup.adopt.clients import CLAUDE_CODE, CODEX, GEMINI, Client
from stockade.setup.adopt.documents import list_at, table_at, value_at
from stockade.setup.adopt.entry import is_off, is_ours
from stockade.setup.adopt.own_rules import is_open, own_rules
from stockade.setup.adopt.own_tools import CLAUDE_FILE, CLOSING, CODEX_FILE, GEMINI_FILE, OPEN, Setting
from stockade.setup.adopt.served import RUN_HERE, SERVER
from stockade_policy.policy import Policy

PROGRAMS = {CLAUDE_CODE: "claude", CODEX: "codex", GEMINI: "gemini"}

# A client runs the hooks that are declared in these, or reads the files that they name.
OBEYED = {
    ".claude/": [CLAUDE_CODE],
    "CLAUDE.md": [CLAUDE_CODE],
    "CLAUDE.local.md": [CLAUDE_CODE],
    ".codex/": [CODEX],
    ".gemini/": [GEMINI],
    "GEMINI.md": [GEMINI],
    "AGENTS.md": [CLAUDE_CODE, CODEX],  # it could be made a link to .env
    "AGENTS.override.md": [CODEX],
    ".agents/": [CODEX, GEMINI],
}


def policy_path(project: Path) -> Path:
    return project / served.POLICY


def project_around(folder: Path) -> Path:
    """The nearest folder below the home directory that has a policy of the person's, or else `folder` itself."""
    for above in (folder, *folder.parents):
        if Path.home().resolve().is_relative_to(above):
            break
        if os.path.isfile(policy_path(above)) and (above == folder or above.stat().st_uid == os.getuid()):
            return above
    return folder


def in_use(*folders: Path) -> list[Client]:
    def has_files(client: Client, folder: Path) -> bool:
        paths = clients.files_of(client, folder, hosts.holding(folder))
        return any(map(os.path.exists, [*paths, *files_of(client, folder)]))

    return [
        client
        for client, program in PROGRAMS.items()
        if shutil.which(program) or any(has_files(client, folder) for folder in folders)
    ]


def files_of(client: Client, folder: Path) -> list[Path]:
    """Those in which `--exclusive` may have left settings."""
    others = [".mcp.json", ".claude/settings.json"] if client == CLAUDE_CODE else []
    return [folder / name for name in (CLOSING[client][0].file, *others)]


def left_in(client: Client, folder: Path) -> Iterator[tuple[Path, str]]:
    """What `--exclusive` has left in this folder's files, in words."""
    first = CLOSING[client][0].file
    if not in_effect.left_on(client, [folder / first]):
        for setting in CLOSING[client]:
            key = ".".join(setting.keys)
            yield folder / first, f"{', '.join(setting.value)} in {key}" if isinstance(setting.value, list) else key
    path = folder / (".mcp.json" if client == CLAUDE_CODE else first)
    for keys, entry in documents.entries(files.document(path)):
        named = served.policy_of(client, entry, folder)
        if keys[-1] == SERVER and is_ours(entry) and named and named.match(served.POLICY):
            yield path, ".".join(keys)


def folders_to_close(client: Client, project: Path, folder: Path) -> list[Path]:
    """The project, and also `folder` if a client that starts there would not find the project's settings."""
    return [project] if in_effect.looks_in(client, folder, project) else [project, folder]


def _claude_server(project: Path, folder: Path, server: dict[str, Any], in_git: bool) -> list[Setting]:
    """Teams commit .mcp.json. The entry then goes where Claude Code keeps a person's own servers for a repository."""
    shared = Setting(".mcp.json", ("mcpServers", SERVER), server)
    path = folder / shared.file
    is_known_by_path = not hosts.holding(folder) and in_effect.main_work_tree(folder) == folder
    if not in_git and is_known_by_path and out_of_git.is_tracked(path):
        is_usable = _holds(shared, files.document(path)) and not repointed(CLAUDE_CODE, project, folder, [shared])
        if not is_usable:
            own = clients.personal_file(CLAUDE_CODE, None)
            return [Setting(str(own), ("projects", str(folder), *shared.keys), server)]
    return [shared, Setting(CLAUDE_FILE, ("enabledMcpjsonServers",), [SERVER])]


def settings_for(client: Client, project: Path, folder: Path, command: list[str], *, in_git: bool) -> list[Setting]:
    """For a client that starts in `folder`."""
    if host := hosts.holding(folder):
        command = host.launcher([])[0] + command
    server: dict[str, Any] = {
        "command": command[0],
        "args": [*command[1:], "serve", "--policy", str(policy_path(project))],
    }
    if client == CLAUDE_CODE:
        adding = _claude_server(project, folder, server, in_git)
    elif client == CODEX:
        # Left to itself, it passes few variables on, gives a call a minute, and starts before a server is ready.
        server |= {"env_vars": ["SSH_AUTH_SOCK", "XDG_CONFIG_HOME", "XDG_STATE_HOME"]}
        server |= {"tool_timeout_sec": 900, "required": True}
        adding = [Setting(CODEX_FILE, ("mcp_servers", SERVER), server)]
    else:
        adding = [Setting(GEMINI_FILE, ("mcpServers", SERVER), server)]
        if not host:
            adding += [
                Setting(GEMINI_FILE, ("mcpServers", SERVER, "env", name), value)
                for name, value in clients.GEMINI_SSH_AGENT.items()
            ]
    return adding + repointed(client, project, folder, adding) + CLOSING[client]


def repointed(client: Client, project: Path, folder: Path, settings: list[Setting]) -> list[Setting]:
    """New arguments for each entry that is already there, but names a missing policy or another project's."""
    found = []
    for setting in (setting for setting in settings if isinstance(setting.value, dict)):
        entry = table_at(files.document(folder / setting.file), setting.keys)
        if is_ours(entry) and served.is_stale(served.policy_of(client, entry, folder), project):
            arguments = served.arguments_with(entry, policy_path(project))
            found.append(Setting(setting.file, (*setting.keys, "args"), arguments, replaces=True))
    return found


def carried_over(client: Client, project: Path, folder: Path, policy: Policy) -> list[Setting]:
    """The client's rules on commands, for our tools that do the same. Its rules on paths must be in the policy."""
    rules = own_rules(client, project, folder)
    if missing := rules.missing_from(policy, project):
        raise Failure(
            f"its settings keep it from files that the policy grants. Add {' and '.join(missing)} "
            f"under `files` in {policy.sources[0]}, and run this again"
        )
    settings = []
    for effect in ("deny", "ask"):
        tools = rules.tools(effect, policy)
        if tools and client == CLAUDE_CODE:
            names = [f"mcp__{SERVER}__{tool}" for tool in tools]
            settings.append(Setting(CLAUDE_FILE, ("permissions", effect), names))
        elif tools and effect == "deny":  # it asks about every other tool of a server
            settings.append(Setting(GEMINI_FILE, ("mcpServers", SERVER, "excludeTools"), tools))
    return settings


def _holds(setting: Setting, document: Any) -> bool:
    value = value_at(document, setting.keys)
    if isinstance(setting.value, dict):
        return isinstance(value, dict) and is_ours(value)
    if isinstance(setting.value, list) and not setting.replaces:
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
        if isinstance(value, list) and not setting.replaces:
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


def why_not_closed(client: Client, folder: Path, policy: Policy | None) -> str:
    """A sentence, or empty if the client's own shell and file tools are off when it starts in `folder`."""
    sources = in_effect.sources(client, folder)
    obeyed = [source.path for source in sources if not source.skipped]
    if not (left_on := in_effect.left_on(client, obeyed)):
        if policy and (path := next((path for path in obeyed if _is_writable(policy, path)), None)):
            return f"The model can turn {client.name}'s own tools on again, since the policy lets it write {path}"
        return ""
    skipped = [source.skipped for source in sources if source.skipped and source.path.exists()]
    why = skipped[0] if skipped else "`stockade adopt --exclusive`, run in this folder, turns them off"
    if left_on == in_effect.left_on(client, []):
        return f"{client.name}'s own shell and file tools bypass Stockade in {folder}, and can read .env: {why}"
    return f"Some of {client.name}'s own tools bypass Stockade in {folder} ({', '.join(left_on)}): {why}"


def why_not_served(client: Client, project: Path, folder: Path, policy: Policy | None) -> str:
    """Empty if our tools reach `folder`, and are forbidden what the client's own were. Its entry's policy counts."""
    try:
        policy = served.policy_served(client, project, folder) or policy
        settings = carried_over(client, project, folder, policy) if policy else []
    except Failure as failure:
        return str(failure)
    contents = [files.document(source.path) for source in in_effect.sources(client, folder) if not source.skipped]
    lost = [
        tool
        for setting in settings
        for tool in setting.value
        if not any(tool in list_at(content, setting.keys) for content in contents)
    ]
    return f"your rules on commands do not hold for {', '.join(lost)}. {RUN_HERE}" if lost else ""


def _is_writable(policy: Policy, path: Path) -> bool:
    return is_open(policy, path.parents[1], f"{path.parent.name}/{path.name}", write=True)


def _where_it_does_not_hold(client: Client, project: Path, folder: Path) -> str:
    """Asked of a subfolder that need not exist."""
    below = folder / "subfolder"
    finds_ours = any(in_effect.looks_in(client, below, closed) for closed in (project, folder))
    if not finds_ours and in_effect.left_on(client, [source.path for source in in_effect.sources(client, below)]):
        return "a subfolder"
    return "a repository inside this one, such as a submodule"


def still_open(client: Client, project: Path, folder: Path, policy: Policy | None) -> Iterator[str]:
    where = _where_it_does_not_hold(client, project, folder)
    yield f"all its own tools, when it starts in {where}. Run `stockade adopt --exclusive` there first"
    if client == CLAUDE_CODE:
        yield "what only a subfolder's own settings forbid. Run `stockade adopt --exclusive` there first"
    yield from OPEN[client]
    bare = [name for name, server in in_effect.servers(client, folder) if not is_ours(server) and not is_off(server)]
    if bare:
        yield f"servers that are not in a sandbox: {', '.join(dict.fromkeys(bare))}"
    if unread := ", ".join(dict.fromkeys(own_rules(client, project, folder).unread)):
        yield f"whatever {unread} kept its own tools from: put that in the policy"
    obeyed = [name for name, readers in OBEYED.items() if client in readers]
    if policy and (writable := [name for name in obeyed if is_open(policy, project, name, write=True)]):
        yield f"{', '.join(writable)}, which it obeys and the model can write: add them to files.protect"
