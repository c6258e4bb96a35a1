"""Which git tools a policy offers. Anything that can discard work is offered only if `git_restore` is."""

from collections.abc import Mapping

from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.tool import Tool
from stockade.git import arguments as a
from stockade.git.tools import TOOLS
from stockade.monitor import checks
from stockade_policy.decision import Decision, decide_tool, deny
from stockade_policy.policy import Policy

_DISCARDING = ("git_restore", "git_rebase", "git_sequence", "git_delete_branch")
_DISCARDING_ACTION = {"git_stash": "drop", "git_tag": "delete", "git_worktree": "remove"}


def _may_discard(policy: Policy) -> bool:
    """Return whether there is a policy file that allows `git_restore`. A policy written by `adopt` denies it."""
    return policy.source is not None and not decide_tool(policy.document.tools, "git_restore").denied


def tools(policy: Policy) -> Mapping[str, Tool]:
    """Return the table of tools, without the arguments that discard work if the policy does not allow that."""
    if _may_discard(policy):
        return TOOLS
    narrowed = {"git_pull": replace(TOOLS["git_pull"], omit=("rebase",))}
    for name, action in _DISCARDING_ACTION.items():
        narrowed[name] = replace(TOOLS[name], effect="adds", omit=(f"action={action}",))
    return TOOLS | narrowed


def offers(policy: Policy, tool: Tool) -> bool:
    if tool.name in _DISCARDING and not _may_discard(policy):
        return False
    remotes = policy.git.remotes
    if tool.name == "git_push" and not any(rule.push for rule in remotes):
        return False
    if tool.open_world and not remotes:
        return False
    return bool(policy.files.write_roots if tool.mutates else policy.files.roots)


def usable_tools(policy: Policy) -> tuple[str, ...]:
    """Return the names of the tools that the model can call, so that a reply advises no others."""
    offered = (tool for tool in TOOLS.values() if offers(policy, tool))
    return tuple(
        tool.name for tool in offered if not checks.decide_by_tool_name(policy, tool, for_every_user=False).denied
    )


def refusal(policy: Policy, tool: Tool, arguments: Arguments) -> Decision | None:
    if not policy.files.grants:
        return deny("files", "no repository is granted", "The user can name one with -r, or in a policy.")
    what = _discarding_part(tool, arguments)
    if not what or _may_discard(policy):
        return None
    if policy.source is None:
        return deny("no-policy", f"{what} is offered only under a policy file", "Use git_stash or git_merge.")
    rule = decide_tool(policy.document.tools, "git_restore").rule
    return deny(rule, f"{what} can discard work, so it is off while git_restore is", "Use git_stash or git_merge.")


def _discarding_part(tool: Tool, arguments: Arguments) -> str:
    """Name the part of the call that can discard work, for a refusal. Returns "" if there is none."""
    if isinstance(arguments, a.Stash | a.Tag | a.WorkTree) and arguments.action == _DISCARDING_ACTION[tool.name]:
        return f"the action `{arguments.action}` of {tool.name}"
    if isinstance(arguments, a.Pull) and arguments.rebase:
        return "git_pull with `rebase`"
    return tool.name if tool.name in _DISCARDING else ""
