"""What git wrote in its own directory, as entries. They land like any others, but the history keeps their meaning."""

import os
import re
from collections.abc import Iterable, Iterator

from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, grouped, in_order, is_folder
from stockade.history.worker.landing import ChangedMeanwhile
from stockade.history.worker.layer import OPAQUE, is_whiteout
from stockade_policy.paths import below, join

# What is new in `objects` and `lfs` lands through `new_objects`.
NEVER_LANDS = re.compile(r"objects|lfs|(worktrees/[^/]+/)?(hooks|config|config\.worktree|modules)|.*\.lock")
_SHARED_INDEX = re.compile(r"(worktrees/[^/]+/)?sharedindex\.[0-9a-f]+")
_LOCKED_BY_GIT = re.compile(r"(worktrees/[^/]+/)?(index|HEAD|packed-refs|refs/.+|reftable/tables\.list)")


def removal(path: str, started: int) -> list[Entry]:
    """The entries that remove a path with all below it, its own first. Raises if any has changed since `started`."""
    if not (state := disk.state_of(path)):
        return []
    found = [(path, state), *(disk.below_folder(path) if is_folder(state) else ())]
    for inner, _ in found:
        if os.lstat(inner).st_ctime_ns > started:
            raise ChangedMeanwhile(inner)
    return [Entry(inner, each, None) for inner, each in found]


def changes(git_dir: str, upper: str, removed: Iterable[str], started: int) -> list[Entry]:
    def compare(folder: str, place: str, *, opaque: bool) -> Iterator[Entry]:
        names = disk.names_in(place)
        opaque = opaque or OPAQUE in os.listxattr(place)
        for name in {*names, *(disk.names_in(folder) if opaque else ())}:
            path = join(folder, name)
            if NEVER_LANDS.fullmatch(below(path, git_dir)):
                continue
            own = join(place, name)
            new = disk.state_of(own)
            if not new or is_whiteout(os.lstat(own)):
                yield from removal(path, started)
            elif _SHARED_INDEX.fullmatch(below(path, git_dir)) and disk.state_of(path):
                continue  # its name is its hash, and every git that reads it sets its time
            elif is_folder(new) and is_folder(disk.state_of(path)):
                yield from compare(path, own, opaque=opaque)
            else:
                old = removal(path, started)
                yield Entry(path, old[0].before if old else None, new)
                yield from old[1:]
                for inner, state in disk.below_folder(own) if is_folder(new) else ():
                    if state.kind != "other":
                        yield Entry(join(path, below(inner, own)), None, state)

    gone = (entry for path in removed for entry in removal(path, started))
    return in_order([*compare(git_dir, upper, opaque=False), *gone])


def locks(git_dir: str, entries: list[Entry]) -> list[str]:
    """The files that git would make, to keep another git from these."""
    files = (entry for entry, _ in grouped(entries) if not is_folder(entry.before or entry.after))
    return [f"{entry.path}.lock" for entry in files if _LOCKED_BY_GIT.fullmatch(below(entry.path, git_dir))]
