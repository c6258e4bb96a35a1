"""The git server's table of tools, and the worker that serves it."""

from functools import partial

from msgspec import msgpack

from stockade.calls.tool import Tool, table
from stockade.git import arguments as a
from stockade.git.job import Job, Setup
from stockade.git.worker import diffs, history, network, staging, status, worktree
from stockade.git.worker.repository import Repository
from stockade.worker import loop

_tool = partial(Tool, tier="long")

# fmt: off
TOOLS = table(
    _tool("git_status", "Show the state of the work tree and the index.",
          a.InRepo, status.git_status),
    _tool("git_diff_unstaged", "Show changes in the work tree that are not staged.",
          a.Diff, diffs.git_diff_unstaged),
    _tool("git_diff_staged", "Show the changes that the next commit would hold.",
          a.Diff, diffs.git_diff_staged),
    _tool("git_diff", "Compare the work tree with a commit, or two branches or commits with each other.",
          a.DiffTarget, diffs.git_diff),
    _tool("git_log", "List the commit history, newest first.",
          a.Log, history.git_log),
    _tool("git_show", "Show a commit with its patch, or a file or directory as it was at a commit.",
          a.Show, history.git_show),
    _tool("git_blame", "Show who last changed each line of a file, and in which commit.",
          a.Blame, history.git_blame),
    _tool("git_branch", "List branches.",
          a.Branches, history.git_branch),
    _tool("git_add", "Stage files or directories for the next commit. Leaves out ignored and hidden files.",
          a.Add, staging.git_add, "adds", idempotent=True),
    _tool("git_reset", "Unstage everything. The work tree stays as it is.",
          a.InRepo, staging.git_reset, "destroys", idempotent=True),
    _tool("git_commit", "Commit what is staged. Hooks do not run.",
          a.Commit, staging.git_commit, "adds"),
    _tool("git_create_branch", "Create a branch, without switching to it.",
          a.CreateBranch, staging.git_create_branch, "adds"),
    _tool("git_checkout", "Switch to a branch, tag or commit. Never discards uncommitted work.",
          a.Checkout, worktree.git_checkout, "adds"),
    _tool("git_merge", "Merge a branch or commit into the current branch.",
          a.Merge, worktree.git_merge, "adds"),
    _tool("git_stash", "Set changes to tracked files aside, bring them back, or list what is set aside.",
          a.Stash, worktree.git_stash, "adds"),
    _tool("git_restore", "Discard uncommitted changes to the named paths for good, or unstage them.",
          a.Restore, worktree.git_restore, "destroys", idempotent=True),
    _tool("git_fetch", "Download a remote's branches and their tags.",
          a.Fetch, network.git_fetch, "adds", idempotent=True, open_world=True),
    _tool("git_pull", "Fetch, then fast-forward the current branch.",
          a.Fetch, network.git_fetch, "adds", open_world=True),
    _tool("git_push", "Push one branch to a remote.",
          a.Push, network.git_push, "destroys", open_world=True, previews=True),
)
# fmt: on
FAST_FORWARD = _tool("fast_forward", "The second half of git_pull.", a.Fetch, worktree.fast_forward, "adds")

SIGNING = ("git_commit", "git_merge")
# Those that the user's own git would have run.
HOOKS = {
    "git_commit": ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit"),
    "git_checkout": ("post-checkout",),
    "git_restore": ("post-checkout",),
    "git_merge": ("pre-merge-commit", "prepare-commit-msg", "commit-msg", "post-merge"),
    "git_pull": ("post-merge",),
    "git_push": ("pre-push",),
}


def main() -> None:
    decode = msgpack.Decoder(Job).decode
    loop.serve(TOOLS | table(FAST_FORWARD), Setup, lambda setup, job: Repository(setup, decode(job)))
