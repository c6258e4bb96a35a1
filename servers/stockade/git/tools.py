"""The git server's table of tools. `worker/main.py` has their handlers."""

from functools import partial

from stockade.calls.step import NOTHING, Step
from stockade.calls.tool import Reply, Tool, table
from stockade.git import arguments as a
from stockade.git.job import GitLanding, Located
from stockade.git.remotes.local_remote import LocalRemote
from stockade.guards.facts import Facts
from stockade.history.steps import Layer

_tool = partial(Tool, tier="long")

# fmt: off
TOOLS = table(
    _tool("git_status", "Show the state of the work tree and the index.",
          a.InRepo, "reads"),
    _tool("git_diff_unstaged", "Show changes in the work tree that are not staged.",
          a.Diff, "reads"),
    _tool("git_diff_staged", "Show the changes that the next commit would hold.",
          a.Diff, "reads"),
    _tool("git_diff", "Compare the work tree with a commit, or two branches or commits with each other.",
          a.DiffTarget, "reads"),
    _tool("git_log", "List the commit history, newest first.",
          a.Log, "reads"),
    _tool("git_show", "Show a commit with its patch, or a file or directory as it was at a commit.",
          a.Show, "reads"),
    _tool("git_blame", "Show who last changed each line of a file, and in which commit.",
          a.Blame, "reads"),
    _tool("git_branch", "List branches.",
          a.Branches, "reads"),
    _tool("git_add", "Stage files or directories for the next commit. Leaves out ignored and hidden files.",
          a.Add, "adds", idempotent=True),
    _tool("git_reset", "Unstage everything or some paths, or move the branch. The work tree stays as it is.",
          a.Reset, "destroys"),
    _tool("git_commit", "Commit what is staged.",
          a.Commit, "adds"),
    _tool("git_create_branch", "Create a branch, without switching to it.",
          a.CreateBranch, "adds"),
    _tool("git_delete_branch", "Delete a local branch, merged or not.",
          a.OneBranch, "destroys", idempotent=True),
    _tool("git_tag", "List, create or delete local tags. A message makes one annotated.",
          a.Tag, "destroys"),
    _tool("git_worktree", "List, add or remove work trees.",
          a.WorkTree, "destroys"),
    _tool("git_checkout", "Switch to a branch, tag or commit. Never discards uncommitted work.",
          a.OneBranch, "adds"),
    _tool("git_merge", "Merge a branch or commit into the current branch.",
          a.Merge, "adds"),
    _tool("git_rebase", "Replay the current branch's commits onto a branch or commit.",
          a.Rebase, "destroys"),
    _tool("git_cherry_pick", "Commit the changes of one commit on the current branch.",
          a.OneCommit, "adds"),
    _tool("git_revert", "Make a commit that takes back one commit.",
          a.OneCommit, "adds"),
    _tool("git_sequence", "Go on with, or give up, a rebase, cherry-pick, revert or merge that has stopped.",
          a.Sequence, "destroys"),
    _tool("git_stash", "Set changes to tracked files aside, bring them back, or list what is set aside.",
          a.Stash, "destroys"),
    _tool("git_restore", "Discard uncommitted changes to the named paths for good, or unstage them.",
          a.Restore, "destroys", idempotent=True),
    _tool("git_fetch", "Download a remote's branches and their tags.",
          a.Fetch, "adds", idempotent=True, open_world=True),
    _tool("git_pull", "Fetch, then fast-forward the current branch.",
          a.Pull, "adds", open_world=True),
    _tool("git_push", "Push one branch to a remote.",
          a.Push, "destroys", open_world=True, previews=True),
)
# fmt: on
FINISH_PULL = _tool("finish_pull", "The second half of git_pull.", a.Pull, "adds")
REFRESH_INDEX = _tool("refresh the index", "Note the times of files that need a filter for it.", a.InRepo, "adds")

LOCATE = Step("locate", str, Located, "reads", needs_survey=True)  # takes the `repo_path` of a change
LOCAL_REMOTE = Step("local remote", str, LocalRemote, "reads", needs_survey=True)  # takes a path in a write grant
FETCH_OBJECTS = Step("fetch objects", tuple[str, ...], Reply, "destroys")  # by their ids, into a partial clone

# These steps get their facts from `Located`, and not from the survey.
PREPARE_LAYER = Step("prepare git's layer", Layer, str, "destroys")  # returns why it cannot be used, or ""
LAND_LAYER = Step("land git's layer", GitLanding, Reply, "destroys")
WARM_UP = Step("warm up", Facts, NOTHING, "reads")  # for a spare sandbox; it takes the last call's facts
DISCARD_LAYER = Step("discard git's layer", Layer, NOTHING, "destroys")

SIGNING_TOOLS = (
    "git_commit", "git_merge", "git_rebase", "git_cherry_pick", "git_revert", "git_sequence", "git_tag",
    FINISH_PULL.name,
)  # fmt: skip
# The hook events of each tool. For the tools that make commits, the events depend on what the call did, so their
# workers report them in `Details.events`.
HOOK_EVENTS = {
    "git_checkout": ("post-checkout",),
    "git_restore": ("post-checkout",),
    "git_worktree": ("post-checkout",),  # only when it adds one
    "git_push": ("pre-push",),
}
