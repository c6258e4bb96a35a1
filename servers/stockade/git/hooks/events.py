"""The events for which git runs hooks, as each kind of work brings them about."""

from stockade.git.details import Details

COMMIT = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit")
AMEND = (*COMMIT, "post-rewrite")
MERGE = ("pre-merge-commit", "prepare-commit-msg", "commit-msg", "post-merge")
MERGE_WITHOUT_COMMIT = ("post-merge",)  # a fast-forward or a squash
PICK = ("prepare-commit-msg", "post-commit")  # also a revert, and each step of a rebase
REBASE_START = ("pre-rebase", "post-checkout")
REBASE_END = ("post-rewrite",)

ALL = tuple(dict.fromkeys((*AMEND, *MERGE, *REBASE_START, "pre-push")))


def occasion(*events: str, message: str | None = None) -> bytes:
    """For a reply's `data`: the events of a call, and the message of a commit that is still to be made."""
    return Details(events, message).packed()
