"""The hook events that each kind of git operation triggers."""

from stockade.git.details import Details

COMMIT = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit")
AMEND = (*COMMIT, "post-rewrite")
MERGE = ("pre-merge-commit", "prepare-commit-msg", "commit-msg", "post-merge")
MERGE_WITHOUT_COMMIT = ("post-merge",)  # a fast-forward or a squash
PICK = ("prepare-commit-msg", "post-commit")  # also a revert, and each step of a rebase
REBASE_START = ("pre-rebase", "post-checkout")
REBASE_END = ("post-rewrite",)

ALL = tuple(dict.fromkeys((*AMEND, *MERGE, *REBASE_START, "pre-push")))


def reply_data(*events: str, message: str | None = None) -> bytes:
    """Return a reply's `data`: the call's hook events, and the message of a commit that is still to be made."""
    return Details(events, message).packed()
