"""What the worker that ran git leaves in the layer's scratch folder, for the worker that lands it."""

from msgspec import Struct

from stockade.git.worker.intent import StoredSecret
from stockade.git.worker.saved.state import GitChange

OUTCOME = "outcome.json"  # it is written last, and only if there is something to judge
TRACKED = "tracked"  # the `Listing` of the index before the call; only if git could write the work tree
UNREACHABLE = "unreachable.pack"  # only if the change leaves objects to `git gc`

# Where a copy's changed files lie, in the form of an overlay's upper folder.
COPIED_GIT_DIRECTORY = "git"
COPIED_WORK_TREE = "tree"


class Outcome(Struct, frozen=True):
    """The result of a change, for judging it. Relative paths start at `top`."""

    change: GitChange
    doing: str
    question_ids: list[str]  # the ids for which the person's answer holds
    top: str  # the work tree that was written; for `git_worktree`, this is not the call's own
    git_dir: str  # of that work tree
    written_root: str | None  # the folder that the work tree's upper folder stands for; None if git wrote no work tree
    guarded: dict[str, str]  # the paths in the index and in commits that need approval, each with its rule
    secrets: list[StoredSecret]  # these need approval too
    exempt: list[str]  # guarded paths that may change unasked
    removes_work_tree: bool  # its untracked files go too
    overlooked: list[str]  # edited, and marked assume-unchanged or skip-worktree
    removed: list[str]  # absolute paths that git removed from a copy, which cannot hold whiteouts on every file system
