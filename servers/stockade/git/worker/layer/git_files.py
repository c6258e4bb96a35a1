"""The entries for what git wrote in its own directory.

They land like any others, but the history records their meaning (refs, index and so on) and not the files.
"""

import os
import re
from collections.abc import Iterable, Iterator

from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, State, grouped, in_order, is_folder
from stockade.history.worker.layer import is_whiteout
from stockade.history.worker.stage import ChangedMeanwhile
from stockade_policy.paths import below, join, within
from stockade_sandbox.layers import OPAQUE

# What is new in `objects` and `lfs` lands through `new_objects`.
NEVER_LANDS = re.compile(r"objects|lfs|(worktrees/[^/]+/)?(hooks|config|config\.worktree|modules)|.*\.lock")
_SHARED_INDEX = re.compile(r"(worktrees/[^/]+/)?sharedindex\.[0-9a-f]+")
_LOCKED_BY_GIT = re.compile(r"(worktrees/[^/]+/)?(index|HEAD|packed-refs|shallow|refs/.+|reftable/tables\.list)")
_PACKED_REFS = "packed-refs"


def removal_entries(path: str, started: int) -> list[Entry]:
    """Return the entries that remove a path and all below it, its own first. Raises if any changed since `started`."""
    if not (state := disk.state_of(path)):
        return []
    found = [(path, state)]
    if is_folder(state):
        found += disk.walk(path)
    for inner, _ in found:
        if os.lstat(inner).st_ctime_ns > started:
            raise ChangedMeanwhile(inner)
    return [Entry(inner, each, None) for inner, each in found]


def changes(
    git_dir: str, upper: str, removed: Iterable[str], started: int, never_lands: re.Pattern[str]
) -> list[Entry]:
    """Compare a git directory with its `upper` folder, and return the entries that would land git's changes."""

    def removal_by_git(path: str) -> list[Entry]:
        found = removal_entries(path, started)
        if not found and _is_in_refs(git_dir, path):  # the ref may have been moved to `packed-refs`
            raise ChangedMeanwhile(path)
        return found

    def compare(folder: str, place: str, *, opaque: bool) -> Iterator[Entry]:
        names = disk.names_in(place)
        opaque = opaque or OPAQUE in os.listxattr(place)
        all_names = {*names, *disk.names_in(folder)} if opaque else set(names)
        for name in all_names:
            path = join(folder, name)
            if never_lands.fullmatch(below(path, git_dir)):
                continue
            in_upper = join(place, name)
            new = disk.state_of(in_upper)
            if not new or is_whiteout(os.lstat(in_upper)):
                yield from removal_by_git(path)
            elif _SHARED_INDEX.fullmatch(below(path, git_dir)) and disk.state_of(path):
                continue  # its name is its hash, and every git that reads it sets its time
            elif is_folder(new) and is_folder(disk.state_of(path)):
                yield from compare(path, in_upper, opaque=opaque)
            else:
                old = removal_entries(path, started)
                yield Entry(path, old[0].before if old else None, new)
                yield from old[1:]
                if is_folder(new):
                    for inner, state in disk.walk(in_upper):
                        if state.kind != "other":
                            yield Entry(join(path, below(inner, in_upper)), None, state)

    gone = (entry for path in removed for entry in removal_by_git(path))
    return in_order([*compare(git_dir, upper, opaque=False), *gone])


def _is_in_refs(git_dir: str, path: str) -> bool:
    return within(path, join(git_dir, "refs"))


def pin_packed_refs(git_dir: str, entries: list[Entry], holder: str, started: int, *, deletes: bool) -> list[Entry]:
    """Add an entry that swaps `packed-refs` for a copy, so the landing locks that file and fails if it has changed.

    Removing a loose ref, or creating a new one, is correct only with the packed refs that git saw. `deletes` is passed
    in because a deleted ref has no entry if it was packed while git ran.
    """
    path = join(git_dir, _PACKED_REFS)
    refs = [entry for entry in entries if _is_in_refs(git_dir, entry.path)]
    deletes = deletes or any(not entry.after for entry in refs)
    adds = any(not entry.before for entry in refs)
    if not (deletes or adds) or any(entry.path == path for entry in entries):
        return entries
    old = removal_entries(path, started)
    if not deletes and disk.state_of(f"{path}.lock"):  # the file is unchanged, and git adds refs without that lock too
        return entries
    before = old[0].before if old else None
    copy = join(holder, _PACKED_REFS)
    if before:
        disk.make(copy, before, path)
    else:  # git treats an empty file like a missing one
        disk.make(copy, State("file", 0o644, mtime=started))
    return in_order([*entries, Entry(path, before, disk.state_of(copy))])


def may_be_packing(git_dir: str, changed: str) -> bool:
    """Return whether a concurrent `git pack-refs` could explain the change to this path."""
    if _is_in_refs(git_dir, changed):
        return changed.endswith(".lock") or not disk.state_of(changed)
    return changed.removesuffix(".lock") == join(git_dir, _PACKED_REFS)


def locks(git_dir: str, entries: list[Entry]) -> list[str]:
    """Return the lock files that git would create to keep another git away from these entries."""
    files = (entry for entry, _ in grouped(entries) if not is_folder(entry.before or entry.after))
    return [f"{entry.path}.lock" for entry in files if _LOCKED_BY_GIT.fullmatch(below(entry.path, git_dir))]
