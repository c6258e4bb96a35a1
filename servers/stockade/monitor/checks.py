"""The checks that the gate makes on every call. They need only the tool's row in its table, and no server's code."""

from stockade.calls.tool import Tool
from stockade_policy.decision import Decision, decide_tool, deny, first_match
from stockade_policy.files import Access, Files, decide_name
from stockade_policy.policy import Policy


def decide_by_tool_name(policy: Policy, tool: Tool, *, for_every_user: bool) -> Decision:
    """Decide on the tool by its names alone: first by the HTTP user's list of tools, then by the `tools` section."""
    names = (tool.name, tool.same_as or tool.name)
    user = policy.document.http.users.get(policy.user or "")
    if user and user.tools is not None and not for_every_user and not first_match(user.tools, *names):
        by_groups = any(group.tools is not None for group in policy.document.http.groups.values())
        rule = f"http.users.{policy.user}.tools" + (" and http.groups" if by_groups else "")
        return deny(rule, f"this user may not use {tool.name}", "Use a listed tool.")
    return decide_tool(policy.document.tools, *names, *tool.bound_by)


def decide_by_paths(files: Files, paths: list[tuple[str, Access]]) -> Decision | None:
    """Return the first refusal, or else the decision on the last path. Return None if there are no paths."""
    decision = None
    for path, access in paths:
        decision = decide_name(files, files.absolute(path), access)
        if decision.denied:
            break
    return decision
