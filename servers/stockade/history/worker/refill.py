"""Refilling: giving a file new content in its old inode, to keep an owner, group or ACL that a sandbox cannot set.

The landing swaps the new file in as usual. The old file is then filled in the holder, and swapped back. So the path has
a whole version at every moment.
"""

import os
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from stockade.history.worker import attributes, disk
from stockade.history.worker.arriving import state_with_attributes
from stockade.history.worker.entries import Entry, State, looks_the_same, state_from
from stockade.history.worker.step import Step, reverse, take


class Refill(Struct, frozen=True, array_like=True):
    step: Step
    wanted: State


class Refills:
    """Tracks which files of one landing get an old inode."""

    def __init__(self) -> None:
        self._keeping_inode: set[str] = set()  # paths that keep the inode that they have
        self.spares: dict[str, str] = {}  # paths that get an inode from the history, and where each inode waits
        self.originals: set[int] = set()  # the inodes that come from the history

    def decide(self, entry: Entry, new_at: Callable[[str], str]) -> bool:
        """Decide whether the entry's file keeps its inode. Remember the result, and return it."""
        if not entry.before or not entry.after or not attributes.needs_its_inode(entry.before):
            return False
        if entry.path in self.spares or not (new := state_with_attributes(new_at(entry.path))):
            return False
        is_original = new.inode in self.originals and attributes.needs_its_inode(new)
        if not is_original and _is_needed(entry, new) and _is_possible(entry):
            self._keeping_inode.add(entry.path)
        return entry.path in self._keeping_inode

    def for_entry(self, entry: Entry, slot_of: Callable[[str], str], new: State) -> Refill | None:
        assert entry.after
        if slot := self.spares.get(entry.path):
            step = Step(entry.path, slot, state_with_attributes(slot), new)
        elif entry.path in self._keeping_inode:
            step = Step(entry.path, slot_of(entry.path), entry.before, new)
        else:
            return None
        return Refill(step, _wanted_state(step, entry.after))


def _is_needed(entry: Entry, new: State) -> bool:
    """Return whether `new`, the file that waits to land, would lack an owner, group or ACL that the old inode has.

    If the entry names attributes for the new version, the file is to get exactly those.
    """
    before, after = entry.before, entry.after
    if not before or not after or before.kind != "file" or after.kind != "file":
        return False
    if after.attributes is None:
        lacks_acl = attributes.foreign_acls(before.attributes) and not attributes.foreign_acls(new.attributes)
        return bool(lacks_acl) or (before.is_foreign and not new.is_foreign)
    acls = attributes.foreign_acls(after.attributes)
    if acls != attributes.foreign_acls(before.attributes):
        return False
    # An ACL or a group that the new file has inherited can look the same in a sandbox, and yet be a different one.
    return bool(acls) or (before.is_foreign and after.is_foreign)


def _is_possible(entry: Entry) -> bool:
    """Return whether the old inode may be written.

    Refuse a file with another name, which could be guarded or lie outside the grants.
    """
    assert entry.before and entry.after
    if attributes.CAPABILITY in dict(entry.before.attributes or ()):
        return False
    with suppress(OSError), disk.Opened(entry.path, os.O_WRONLY | os.O_NONBLOCK) as fd:
        status = os.fstat(fd)
        return status.st_nlink == 1 and (status.st_uid == os.geteuid() or entry.after.mode == entry.before.mode)
    return False


def _wanted_state(step: Step, after: State) -> State:
    """Return the state of the refilled file.

    The step has the old inode as its `before`, and the new file as its `after`.
    """
    before, new = step.before, step.after
    assert before and new
    kept = after.attributes
    if kept is None:
        merged = dict(new.attributes or ()) | dict(attributes.foreign_acls(before.attributes))
        kept = tuple(sorted(merged.items()))
    return replace(new, mode=after.mode, inode=before.inode, is_foreign=before.is_foreign, attributes=kept)


def carry_out(refill: Refill) -> bool:
    """Fill the old inode and swap it back. Recovery may safely repeat this.

    Return False if the new file stays, without the rights that only the old inode has.
    """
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
            attributes.apply(target, wanted.attributes, wanted.mode)
            os.utime(target, ns=(wanted.mtime, wanted.mtime))
        os.fsync(target)
        filled = state_from(os.fstat(target))
    if not filled:
        return False
    with suppress(OSError):
        return take(replace(reverse(step), after=filled), lenient=True)
    return False
