"""Which servers exist, and how a policy becomes a gate.

Classes are named here and not imported, so that a process loads only the servers that it runs.
"""

from collections.abc import Collection
from pkgutil import resolve_name
from typing import NamedTuple

from stockade.monitor import host_programs
from stockade.monitor.gate import Gate
from stockade.monitor.offering import ThirdPartyService
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Service
from stockade_policy.loading.load import Installation
from stockade_policy.policy import Policy
from stockade_sandbox import runtime


class Server(NamedTuple):
    service: str  # the service's class, as `module:name`
    # Its tools' names, as in its `tools.py`. They are repeated here, since a policy can name the tools of a server that
    # is not loaded.
    tools: str
    has_network: bool = True  # whether any of its sandboxes can have a network


# The key is the server's section in the policy.
SERVERS = {
    "filesystem": Server(
        "stockade.filesystem.plan:Filesystem",
        """read_text_file read_file read_media_file read_multiple_files write_file edit_file create_directory
        list_directory list_directory_with_sizes directory_tree move_file copy_file delete_file search_files
        search_text get_file_info list_allowed_directories""",
        has_network=False,
    ),
    "git": Server(
        "stockade.git.plan:Git",
        """git_status git_diff_unstaged git_diff_staged git_diff git_log git_show git_blame git_branch git_add
        git_reset git_commit git_create_branch git_delete_branch git_tag git_worktree git_checkout git_merge
        git_rebase git_cherry_pick git_revert git_sequence git_stash git_restore git_fetch git_pull git_push""",
    ),
    "postgres": Server(
        "stockade.postgres.plan:Postgres",
        "query list_tables describe_table execute export_query diagnose resources/list resources/read",
    ),
    "command": Server("stockade.command.plan:Command", "run_command job_output stop_job list_commands"),
    "servers": Server("stockade.wrapped.plan:Wrapped", ""),
}
# The key is the value of `tools.mode`.
_MODES = {
    "direct": "stockade.meta_tools.plan:MetaTools",
    "search": "stockade.meta_tools.search_mode:SearchMode",
    "code": "stockade.meta_tools.code_mode:CodeMode",
}
_RELAY = "stockade_sandbox.relay:Relay"
_META_TOOLS = "search_tools call_tool execute_code read_result"


def service_class(name: str) -> type[Service]:
    found: type[Service] = resolve_name(SERVERS[name].service)
    return found


def _is_same_database(listed: str, url: str) -> bool:
    """Import the PostgreSQL code late. This is called only if both the ceiling and the policy name databases."""
    return bool(resolve_name("stockade.postgres.url:is_same_database")(listed, url))


def installation() -> Installation:
    tools = frozenset(name for server in SERVERS.values() for name in server.tools.split()).union(_META_TOOLS.split())
    return Installation(runtime.installation()[0], tools, _is_same_database)


def enabled_servers(policy: Policy) -> list[str]:
    return [name for name in SERVERS if getattr(policy.document, name) not in (None, {})]


def import_servers(policy: Policy, names: Collection[str]) -> None:
    """Import all that these servers need, so that no call waits for an import, or fails on one after an upgrade."""
    host_programs.remove_writable_import_paths(policy)
    runtime.refuse_imports_after_upgrade()
    for name in names:
        service_class(name)
        if SERVERS[name].has_network:
            resolve_name(_RELAY)
    resolve_name(_MODES[policy.document.tools.mode])


def build_gate(policy: Policy, names: Collection[str]) -> Gate:
    import_servers(policy, names)
    launcher = Launcher(policy)
    services = [service_class(name)(policy, launcher) for name in names]
    meta_tools = resolve_name(_MODES[policy.document.tools.mode])(policy, launcher, services)
    # Third parties come last, so that none can take the name of one of our tools.
    ordered = sorted([*services, meta_tools], key=lambda service: isinstance(service, ThirdPartyService))
    gate = meta_tools.gate = Gate(policy, launcher, ordered, meta_tools.shown)
    return gate
