"""Giving a file new content in its old inode, which alone can have its owner, its group or a foreign list.

The landing swaps the new file in as usual. The old one is then filled in the holder, and swapped back.
So the path has a whole version at every moment.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from stockade.history.worker import attributes, disk
from stockade.history.worker.arriving import with_attributes
from stockade.history.worker.entries import Entry, State, looks_the_same, state_from
from stockade.history.worker.step import Step, reverse, take


class Refill(Struct, frozen=True, array_like=True):
    step: Step
    wanted: State


class Refills:
    """Which files of one landing get an old inode."""

    def __init__(self) -> None:
        self._own: set[str] = set()  # paths that keep the inode that they have
        self.spares: dict[str, str] = {}  # paths that get an inode from the history, and where that waits
        self.originals: set[int] = set()  # the inodes that come from the history

    def decide(self, entry: Entry, new_at: Callable[[str], str]) -> bool:
        """Whether the file keeps its inode."""
        if not entry.before or not entry.after or not attributes.needs_its_inode(entry.before):
            return False
        if entry.path in self.spares or not (new := with_attributes(new_at(entry.path))):
            return False
        is_original = new.inode in self.originals and attributes.needs_its_inode(new)
        if not is_original and _is_needed(entry, new) and _is_possible(entry):
            self._own.add(entry.path)
        return entry.path in self._own

    def for_entry(self, entry: Entry, slot_of: Callable[[str], str], new: State) -> Refill | None:
        assert entry.after
        if slot := self.spares.get(entry.path):
            step = Step(entry.path, slot, with_attributes(slot), new)
        elif entry.path in self._own:
            step = Step(entry.path, slot_of(entry.path), entry.before, new)
        else:
            return None
        return Refill(step, _wanted_state(step, entry.after))


def _is_needed(entry: Entry, new: State) -> bool:
    """`new` is the file that waits to land. If the entry has attributes for it, it is to get just those."""
    before, after = entry.before, entry.after
    if not before or not after or before.kind != "file" or after.kind != "file":
        return False
    if after.attributes is None:
        lacks_list = attributes.foreign_lists(before.attributes) and not attributes.foreign_lists(new.attributes)
        return bool(lacks_list) or (before.is_foreign and not new.is_foreign)
    lists = attributes.foreign_lists(after.attributes)
    if lists != attributes.foreign_lists(before.attributes):
        return False
    # A list or a group that the new file has inherited can look the same, and be another.
    return bool(lists) or (before.is_foreign and after.is_foreign)


def _is_possible(entry: Entry) -> bool:
    """Never for a file with another name, which could be guarded or lie outside the grants."""
    assert entry.before and entry.after
    if attributes.CAPABILITY in dict(entry.before.attributes or ()):
        return False
    with suppress(OSError), disk.Opened(entry.path, os.O_WRONLY | os.O_NONBLOCK) as fd:
        status = os.fstat(fd)
        return status.st_nlink == 1 and (status.st_uid == os.geteuid() or entry.after.mode == entry.before.mode)
    return False


def _wanted_state(step: Step, after: State) -> State:
    """The step has the inode as its `before`, and the new file as its `after`."""
    before, new = step.before, step.after
    assert before and new
    kept = after.attributes
    if kept is None:
        kept = tuple(sorted((dict(new.attributes or ()) | dict(attributes.foreign_lists(before.attributes))).items()))
    return replace(new, mode=after.mode, inode=before.inode, is_foreign=before.is_foreign, attributes=kept)


def carry_out(refill: Refill) -> bool:
    """It may be done twice. False if the new file stays, without what only the old inode has."""
    step, wanted = refill.step, refill.wanted
    if (found := disk.state_of(step.path)) and found.inode == wanted.inode:
        return True
    filled = None
    with (
        suppress(OSError),
        disk.Opened(step.path, disk.READ) as source,
        disk.Opened(step.slot, os.O_WRONLY | os.O_NONBLOCK) as target,
    ):
        status = os.fstat(target)
        if (status.st_ino, status.st_nlink) != (wanted.inode, 1):
            return False
        if not looks_the_same(state_from(os.fstat(source)), step.after):
            return False
        disk.copy_content(source, target)
        if status.st_uid == os.geteuid():
            attributes.give(target, wanted.attributes, wanted.mode)
            os.utime(target, ns=(wanted.mtime, wanted.mtime))
        os.fsync(target)
        filled = state_from(os.fstat(target))
    if not filled:
        return False
    with suppress(OSError):
        return take(replace(reverse(step), after=filled), lenient=True)
    return False
