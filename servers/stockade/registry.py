"""Which servers exist.

Classes are named here and not imported, so that a process loads only the servers that it runs.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from stockade_policy.loading.load import Installation
from stockade_policy.policy import Policy
from stockade_sandbox import runtime

if TYPE_CHECKING:
    from stockade.monitor.service import Service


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
_META_TOOLS = "search_tools call_tool execute_code read_result"


def service_class(name: str) -> "type[Service]":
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
