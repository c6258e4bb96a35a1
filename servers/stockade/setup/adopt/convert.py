"""From the command line of a reference server to ours, with a policy that grants the same and no more."""

import os
import re
from dataclasses import replace
from pathlib import Path

from stockade.calls.tool import Failure
from stockade.guards.git_directories import top_of
from stockade.registry import service_class
from stockade.setup.adopt import containers
from stockade.setup.adopt.clients import GEMINI, GEMINI_SSH_AGENT
from stockade.setup.adopt.conversion import Conversion, Trial, listed, values_of
from stockade.setup.adopt.entry import Entry
from stockade.setup.adopt.hosts import Host
from stockade_policy.paths import within

_NAMES = {
    "filesystem": r"@modelcontextprotocol/server-filesystem(/dist/index\.js)?|mcp-server-filesystem|mcp/filesystem",
    "git": r"mcp[-_]server[-_]git|mcp/git",
    "postgres": r"@modelcontextprotocol/server-postgres(/dist/index\.js)?|mcp-server-postgres|mcp/postgres",
}
_LAUNCHERS = re.compile(r"npx|npm|pnpm|pnpx|yarn|bunx|node|uvx?|pipx|python[\d.]*|docker|podman")
_NAMES_A_PACKAGE = ("--from", "--with", "--package", "-p", "--spec", "--directory", "--name")
REFERENCE_TOOLS = {
    "filesystem": (
        "read_file", "read_text_file", "read_media_file", "read_multiple_files", "write_file", "edit_file",
        "create_directory", "list_directory", "list_directory_with_sizes", "directory_tree", "move_file",
        "search_files", "get_file_info", "list_allowed_directories",
    ),
    "git": (
        "git_status", "git_diff_unstaged", "git_diff_staged", "git_diff", "git_commit", "git_add", "git_reset",
        "git_log", "git_create_branch", "git_checkout", "git_show", "git_branch",
    ),
    "postgres": ("query",),
}  # fmt: skip
_ALWAYS_DENIED = {
    "filesystem": "[delete_file]   # the reference server has no such tool",
    "git": "[git_restore]   # the reference server has no such tool; all else that discards work is off with it",
}
_DATABASE = """\
postgres:
  databases:
    default:
      url: ${DATABASE_URL}   # from the client's entry, so that no password is in this file
      max_rows: 200
      # hide_columns: [public.users.password_hash]   # then run `stockade role`
"""
_VERIFY_TLS = "      verify_tls: true   # as the reference server does, whenever the URL asks for TLS\n"


def recognise(words: list[str]) -> tuple[str, int] | None:
    """Which reference server this starts, and where its name stands."""
    for index, word in enumerate(word.replace("\\", "/") for word in words):
        for kind, name in _NAMES.items():
            if (
                re.fullmatch(rf"(([/.~$]|[A-Za-z]:).*/|docker\.io/)?({name})((@|==|:)[\w.:^~-]+)?", word)
                and words[index - 1] not in _NAMES_A_PACKAGE
            ):
                if index and not _LAUNCHERS.fullmatch(os.path.basename(words[0])):
                    raise Failure(f"it is started through {words[0]}, whose effect is unknown")
                return kind, index
    return None


def _added_tools(kind: str) -> list[str]:
    return [name for name in service_class(kind).tools if name not in REFERENCE_TOOLS[kind] and "/" not in name]


def _is_contained(entry: Entry) -> bool:
    return os.path.basename(entry.command[0]) in ("docker", "podman")


def _database(entry: Entry, launcher: list[str], own: list[str]) -> Conversion:
    if len(own) != 1:
        raise Failure("it does not have exactly one URL")
    url, env = own[0], {}
    if _is_contained(entry):
        if set(values_of(launcher, "--network", "--net")) - {"host"}:
            raise Failure("its database is on a container network")
        env = dict(text.split("=", 1) for text in values_of(launcher, "-e", "--env") if "=" in text)
        url = re.sub(r"host\.(docker|containers)\.internal", "localhost", url)
    elif "NODE_EXTRA_CA_CERTS" in entry.env and "PGSSLROOTCERT" not in entry.env and re.search(r"[?&]ssl", url):
        env["PGSSLROOTCERT"] = entry.env["NODE_EXTRA_CA_CERTS"]
    policy = _DATABASE if "uselibpqcompat=true" in url else _DATABASE + _VERIFY_TLS
    notes = []
    if entry.host and re.search(r"[@/](localhost|127\.0\.0\.1)\b", url):
        notes.append(f"Its URL is now opened from Linux, whose localhost may not be that of {entry.host.name}.")
    return Conversion(["postgres"], policy, env | {"DATABASE_URL": url}, Trial("query", {"sql": "SELECT 1"}), notes)


def _folders(entry: Entry, kind: str, launcher: list[str], own: list[str]) -> dict[str, bool]:
    """As the entry spells them, each with whether it is writable. Empty if they are chosen at each start."""
    known = ("-r", "--repository", "-v", "--verbose") if kind == "git" else ()
    if odd := next((word for word in own if word.startswith("-") and not word.startswith(known)), None):
        raise Failure(f"the option {odd} is unknown")
    folders = own if kind == "filesystem" else list(values_of(own, "-r", "--repository"))
    if _is_contained(entry):
        return containers.on_host(entry, launcher, folders or ["/projects" if kind == "filesystem" else "/"])
    if folders or kind == "filesystem":
        return dict.fromkeys(folders, True)
    if entry.project and (top := top_of(str(entry.project))):
        return {top: True}
    if entry.project or entry.host or not entry.client.starts_in_project:
        raise Failure(
            "it names no repository and is not started in one, so it would be granted none. "
            'Add "-r" and the repository to its `args`, and run this again'
        )
    return {}


def refuse_host_home(host: Host, folders: list[str]) -> None:
    """The default guards know where Linux's programs keep their settings and logins, and not the host's."""
    for folder in folders:
        if within(str(host.app_data).casefold(), os.path.realpath(folder).casefold()):
            raise Failure(f"{folder} holds the settings of {host.name}'s programs, which are not guarded. Name less")


def _files(entry: Entry, kind: str, launcher: list[str], own: list[str]) -> Conversion:
    for folder in values_of(launcher, "--directory", "-C", "--cwd"):
        entry = replace(entry, project=Path(entry.fixed_path(folder)))
    folders = _folders(entry, kind, launcher, own)
    if not folders and entry.host:
        raise Failure(f"its client would name folders as {entry.host.name} does. Name them in its `args`")
    if not folders and kind == "filesystem":
        return Conversion([kind, "--trust-roots"])
    if not folders:
        return Conversion([kind], notes=["It serves only the repository in which the client is started."])

    paths = [entry.host_path(folder) for folder in folders]
    if entry.host:
        refuse_host_home(entry.host, paths)
    first = next(filter(os.path.isdir, paths), "")
    if not first and not any(map(entry.varies, folders)):
        raise Failure(f"{paths[0]} does not exist")
    env: dict[str, str] = {}
    write = [entry.policy_path(folder, env) for folder, writable in folders.items() if writable]
    read = [entry.policy_path(folder, env) for folder, writable in folders.items() if not writable]
    policy = (
        f"files:\n  write: {listed(write)}\n  read: {listed(read)}\n"
        "  # hide: [secrets/]         # besides .env, keys and the like\n"
        "  # protect: [migrations/]   # read, never written\n\n"
        f"{kind}: {{}}\n"
    )
    trial = None
    if first and kind == "filesystem":
        trial = Trial("list_directory", {"path": first})
    elif first and top_of(first):
        trial = Trial("git_status", {"repo_path": first})
    return Conversion([kind], policy, env, trial)


def convert(entry: Entry, kind: str, index: int, restricted_by: str) -> Conversion:
    launcher = entry.command[:index]
    own = [word for word in entry.command[index + 1 :] if word != "--"]
    conversion = _database(entry, launcher, own) if kind == "postgres" else _files(entry, kind, launcher, own)
    if kind == "git" and entry.client == GEMINI and not entry.host:
        conversion.env |= {name: value for name, value in GEMINI_SSH_AGENT.items() if name not in entry.env}
    if restricted_by and not conversion.policy:
        raise Failure(
            f"{restricted_by} restricts its tools, and without a policy our added tools would get around that. "
            "Name its folders in its `args`, and run this again"
        )
    if restricted_by:
        why = "# The client restricts some tools, and these added ones could do the same work."
        conversion.policy += f"\ntools:\n  {why}\n  deny: [{', '.join(_added_tools(kind))}]\n"
    elif conversion.policy and kind in _ALWAYS_DENIED:
        conversion.policy += f"\ntools:\n  deny: {_ALWAYS_DENIED[kind]}\n"
    if entry.client.hidden_switches and not restricted_by:
        conversion.notes.append(
            f"It gains tools. If you turned any off in {entry.client.name}, look at the new ones there too."
        )
    return conversion
