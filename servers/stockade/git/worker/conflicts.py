"""Telling the model about conflicts, and about markers that it has left in files."""

import os
from collections.abc import Callable, Collection

from stockade.calls.tool import Failure, Reply
from stockade.git.worker.formats import MAX_LISTED, listed, literal
from stockade.git.worker.repository import Repository

_MARKER = "^(<{7}|>{7})( |$)"
_MAX_SEARCHED_FILES = 1000


def unmerged(repo: Repository) -> set[str]:
    return repo.index().unmerged_paths()


def list_visible(repo: Repository, paths: Collection[str]) -> str:
    """List the paths for a reply, leaving out hidden ones."""
    return listed(path for path in paths if not repo.hidden(path)) or "hidden files"


def conflict_reply(repo: Repository, stderr: str, advice: str) -> Reply:
    """Return the reply for a git command that stopped on conflicts, which are kept for the model to resolve.

    If git failed for another reason, this raises, so that nothing lands.
    """
    if not (paths := unmerged(repo)):
        raise Failure(stderr)
    return Reply(
        f"There are conflicts in: {list_visible(repo, paths)}. {_hidden_conflict_advice(repo, paths) or advice}",
        failed=True,
    )


def _hidden_conflict_advice(repo: Repository, paths: Collection[str]) -> str:
    return "One is in a hidden file, which only the user can resolve." if any(map(repo.hidden, paths)) else ""


def advice(repo: Repository) -> str:
    if "git_sequence" in repo.setup.usable:
        return "Edit them, then use git_add, and git_sequence to continue. It can also abort."
    return "Edit them, then use git_add and git_commit."


def require_resolved(repo: Repository) -> None:
    if paths := unmerged(repo):
        way_out = _hidden_conflict_advice(repo, paths) or "Edit them, then use git_add."
        raise Failure(f"Nothing was done, since these have conflicts: {list_visible(repo, paths)}. {way_out}")


def start_marker_search(repo: Repository, among: Collection[str] | None = None) -> Callable[[], str]:
    """Search the staged files for new conflict markers. Returns a function that gives a notice of them, or ""."""
    spec = literal(among) if among and len(among) <= MAX_LISTED else []
    changed = repo.start("diff", "--cached", "--name-only", "-z", "--no-textconv", f"-G{_MARKER}", "--", *spec)
    return lambda: _marker_notice(repo, os.fsdecode(changed()).split("\0")[:-1], among)


def _marker_notice(repo: Repository, changed: list[str], among: Collection[str] | None) -> str:
    visible = [path for path in changed if (among is None or path in among) and not repo.hidden(path)]
    paths = visible[:_MAX_SEARCHED_FILES]
    if not paths:
        return ""
    words = ("grep", "--cached", "-l", "-z", "-I", "-E", "-e", _MARKER, "--", *literal(paths))
    found = repo.run(*words, codes=(0, 1)).decode(errors="surrogateescape").split("\0")[:-1]
    return f"Conflict markers are left in: {listed(found)}." if found else ""
