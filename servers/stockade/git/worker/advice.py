"""Rewriting the hints in `git status`, so that only those remain which the model can follow with a tool."""

import re
from collections.abc import Collection

_HINT = re.compile(r"^  \((.*)\)\n", re.MULTILINE)
# Each row has a pattern for git's hint, the tool that follows it, and a new wording if git's would mislead.
_ADVICE = (
    (r'.*"git (\S+) --(continue|skip|abort)".*', "git_sequence", r"use git_sequence to \2 the \1"),
    (r'use "git add\b.*|use "git rm <file>.*', "git_add", ""),
    (r'use "git (restore --staged|rm --cached|reset HEAD) .*', "git_reset", ""),
    (r'use "git restore <file>.*', "git_restore", ""),
    (r'.*"git commit --amend".*|.*"git commit".*', "git_commit", ""),
    (r'use "git push" .*', "git_push", ""),
    (r'use "git pull" to update .*', "git_pull", ""),
    (r'use "git pull" .*', "git_merge", "use git_merge to bring in the remote branch"),
)


def for_tools(status: str, usable: Collection[str]) -> str:
    def reworded(hint: re.Match[str]) -> str:
        for pattern, tool, words in _ADVICE:
            if found := re.fullmatch(pattern, hint[1]):
                return f"  ({found.expand(words) or hint[1]})\n" if tool in usable else ""
        return ""

    if "git_sequence" not in usable:  # a commit also ends a cherry-pick or a revert
        status = re.sub(r'"git (?:cherry-pick|revert) --continue"', '"git commit"', status)
    if "You are in the middle of an am session" in status:
        usable = set(usable) - {"git_sequence"}
    return _HINT.sub(reworded, status).replace('(use "git add" and/or "git commit -a")', '(use "git add")')
