"""What keeps a change to a repository from being taken back, as far as its record and git's files show it."""

import os
from collections.abc import Iterator

from stockade.git.job import Layout
from stockade.git.worker.saved import state
from stockade.git.worker.saved.state import GitChange, Values
from stockade_policy.paths import join

_OWN_LOCKS = ("index.lock", "HEAD.lock", "reftable/tables.list.lock")
_SHARED_LOCKS = ("packed-refs.lock", "refs/stash.lock", "reftable/tables.list.lock")


def lock_files(layout: Layout) -> Iterator[str]:
    """Yield the existing lock files on anything that an undo may write. A git that is killed leaves them behind."""
    yield from filter(os.path.lexists, (join(layout.git_dir, name) for name in _OWN_LOCKS))
    yield from filter(os.path.lexists, (join(layout.common_dir, name) for name in _SHARED_LOCKS))
    for kind in ("refs/heads", "refs/tags"):
        for folder, _, names in os.walk(join(layout.common_dir, kind)):
            yield from (join(folder, name) for name in names if name.endswith(".lock"))


def unwritable_folders(layout: Layout) -> list[str]:
    folders = [layout.git_dir, layout.common_dir]
    for kind in ("refs", "logs/refs"):
        folders += (join(layout.common_dir, f"{kind}{name}") for name in ("", "/heads", "/tags"))
    return [folder for folder in folders if os.path.isdir(folder) and not os.access(folder, os.W_OK)]


def _parent_keys(key: str) -> Iterator[str]:
    while "/" in key:
        key = key.rpartition("/")[0]
        yield key


def conflicting_ref(ref: str, values: Values) -> str:
    """Return a ref that keeps this ref from being created, or "". Git cannot have both `feature` and `feature/x`."""
    inner = (key for key in values if key.startswith(f"{ref}/"))
    return next((key for key in (*_parent_keys(ref), *inner) if values.get(key)), "")


def clashing_entries(now: Values, planned: Values) -> dict[str, str]:
    """Map each new index entry to the present entry that git would drop for it.

    That happens when a file takes a folder's place, or the reverse.
    """
    found = {}
    for key in planned:
        if key.startswith(state.INDEX) and planned[key]:
            for folder in filter(planned.get, _parent_keys(key)):
                if now.get(key) and not now.get(folder):
                    found[folder] = key
                elif now.get(folder) and not now.get(key):
                    found[key] = folder
    return found


def added_work_trees(change: GitChange) -> list[str]:
    return [key for key, before in change.before.items() if key.startswith(state.WORK_TREE) and not before]


def removed_work_trees(change: GitChange) -> list[str]:
    return [key for key, after in change.after.items() if key.startswith(state.WORK_TREE) and not after]


def why_checkout_differs(change: GitChange, now: Values) -> str:
    """Return why the index and the files of a change no longer match what is checked out, or ""."""
    for key in removed_work_trees(change):
        if now.get(key) and state.work_tree(key, now[key]).top != state.work_tree(key, change.before[key]).top:
            return "another work tree has taken its name since"
    for key in added_work_trees(change):
        if now.get(key, "") not in ("", change.after[key]):
            return "its work tree has been used since"
    head = now[state.HEAD]
    if state.HEAD in change.after and head == change.before[state.HEAD]:
        return ""
    touches_work_tree = any(key == state.HEAD or key.startswith(state.INDEX) for key in change.after)
    if touches_work_tree and head != change.head:
        return "something else has been checked out since"
    moved_branch = touches_work_tree and head in change.after and now.get(head, "") != change.before[head]
    has_been_ended = any(change.after[key] and not now.get(key) for key in change.after if key in state.UNFINISHED)
    if (state.HEAD in change.after or moved_branch or has_been_ended) and now.get(head, "") != change.tip:
        return "the branch has new commits since"
    return ""


def why_earlier_branch_is_lost(change: GitChange, now: Values) -> str:
    """Return why HEAD cannot go back to the branch that a change left, or "".

    If that branch has moved, the earlier files would not match it.
    """
    branch = change.before.get(state.HEAD, "")
    if not branch.startswith(state.REF) or now[state.HEAD] == branch or change.earlier_tip is None:
        return ""
    if now.get(branch, "") in (change.earlier_tip, change.after.get(branch)):
        return ""
    return f"{branch}, which was checked out before, has been {'moved' if now.get(branch) else 'deleted'} since"
