"""Protecting edits to files marked assume-unchanged or skip-worktree, which git could destroy without warning."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from stockade.calls.tool import Failure
from stockade.git.worker import conflicts
from stockade.git.worker.formats import nul_list
from stockade.git.worker.repository import Repository
from stockade_policy.paths import join

_ASSUMED_UNCHANGED = "h"  # as `ls-files -v` marks it
_FLAGGED = "hsS"


def overlooked_edits(repo: Repository, marks: str = _FLAGGED) -> set[str]:
    """Return the files that have one of the `marks`, and that differ from the index."""
    present = {path for path in repo.index().paths_marked(marks) if os.path.lexists(join(repo.top, path))}
    if not present:
        return set()
    with repo.scratch_index():
        for option in ("--no-assume-unchanged", "--no-skip-worktree"):
            repo.run("update-index", option, "-z", "--stdin", stdin=nul_list(present))
        return present.intersection(
            repo.run_fields("diff", "--name-only", "-z", "--no-ext-diff", "--ignore-submodules=all")
        )


@contextmanager
def keeping_overlooked_edits(repo: Repository) -> Iterator[None]:
    """Protect edits to assume-unchanged files during a stash or a merge, which may reset the whole work tree.

    Such a reset spares only files marked skip-worktree, so they get that mark for the duration.
    """
    edits = overlooked_edits(repo, _ASSUMED_UNCHANGED)
    if not edits:
        yield
        return
    if repo.is_sparse():  # in a sparse checkout, git sets and clears skip-worktree itself
        raise Failure(
            f"Git could reset files that are marked assume-unchanged: {conflicts.list_visible(repo, edits)}. "
            "Nothing was done."
        )
    repo.run("update-index", "--skip-worktree", "-z", "--stdin", stdin=nul_list(edits))
    try:
        yield
    finally:
        repo.run("update-index", "--no-skip-worktree", "-z", "--stdin", stdin=nul_list(edits))
