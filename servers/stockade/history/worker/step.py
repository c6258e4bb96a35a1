"""One step of a landing: a path is swapped with its place in a holder, unless someone else has changed it."""

import errno
import hashlib
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.history.worker import digests, disk, image
from stockade.history.worker.entries import State, is_folder, looks_the_same
from stockade.history.worker.in_use import COMPANIONS, InUse, has_writer_below, is_in_use_in
from stockade.worker.syscalls import exchange, rename_new
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import join


class Step(Struct, frozen=True, array_like=True):
    path: str
    slot: str  # where the new entry waits, and where the old one goes
    before: State | None
    after: State | None
    old_tree: str = ""  # a fingerprint of what a folder that is displaced must hold
    new_tree: str = ""  # likewise for a folder that arrives
    # Only the step of an entry can be skipped. A move carries along whatever has been changed in it.
    role: Literal["entry", "move", "lock", "object", "git"] = "entry"


def fingerprint(folder: str, contents: Iterable[tuple[str, State]]) -> str:
    """Return a hash of the metadata of a folder's contents.

    The ctime of a file with several names is left out, since it changes when another of the names is swapped.
    """
    rows = sorted(
        (path[len(folder) :], state.inode, state.size, state.mtime, state.ctime if state.links == 1 else 0)
        for path, state in contents
    )
    return hashlib.sha256(ascii(rows).encode()).hexdigest()


def reverse(step: Step) -> Step:
    """Return the step that takes this one back."""
    before, after = _after_swap(step.after), _after_swap(step.before)
    return Step(step.path, step.slot, before, after, old_tree=step.new_tree, new_tree=step.old_tree, role=step.role)


def _after_swap(state: State | None) -> State | None:
    """Forget the ctime, which a swap changes, unless the state has a hash that can be compared when ctimes differ."""
    if state and not state.digest:
        return replace(state, ctime=0)
    return state


def was_taken(step: Step) -> bool:
    """Tell from the disk whether a landing that was cut off had taken this step."""
    waiting = disk.state_of(step.slot)
    if step.after:
        return not waiting or waiting.inode != step.after.inode
    return bool(waiting) or not _is_expected_entry(step, disk.state_of(step.path))


def _is_expected_entry(step: Step, found: State | None) -> bool:
    if step.role == "move" and found and step.before:
        return found.inode == step.before.inode
    return looks_the_same(found, step.before)


def _is_unchanged(step: Step, found: State | None) -> bool:
    if not _is_expected_entry(step, found):
        return False
    before = step.before
    if step.role == "move" or not found or not before or found.kind != "file" or before.ctime in (0, found.ctime):
        return True
    if before.digest:
        return digests.of_file(step.path) == before.digest
    return before.links > 1  # swapping another of the file's names changes its ctime too


def take(step: Step, *, lenient: bool) -> bool:
    """Swap the path with its slot. Return False if someone else has changed the path.

    Raise `InUse` for a file that another process is writing. A `lenient` step opens closed folders.
    """
    name = disk.name_of(step.path)
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(disk.parent_of(step.path))
            is_beside = step.slot.rpartition("/")[0] == step.path.rpartition("/")[0]
            holder = folder if is_beside else stack.enter_context(disk.parent_of(step.slot))
        except OSError as error:
            if error.errno in disk.NOT_THERE:
                return False
            raise
        if lenient:
            stack.enter_context(disk.with_owner_access(folder))
            stack.enter_context(disk.with_owner_access(holder))
        waiting = disk.state_in(holder, disk.name_of(step.slot))
        if (waiting and waiting.inode) != (step.after and step.after.inode):
            return False
        if not _is_unchanged(step, disk.state_in(folder, name)):
            return False
        if step.role != "move" and _would_cut_off_a_writer(step, folder):
            raise InUse(step.path)
        for path, state in ((step.path, step.before), (step.slot, step.after)):
            if lenient and is_folder(state):  # moving a folder changes its `..`
                stack.enter_context(disk.with_owner_access(stack.enter_context(disk.Opened(path, os.O_PATH))))
        try:
            _swap(step, folder, holder)
        except (FileExistsError, FileNotFoundError):
            return False
        except OSError as error:
            if error.errno == errno.EXDEV and step.role != "move" and is_folder(step.before):
                return _swap_piecewise(step)
            if error.errno == errno.EBUSY:
                error.strerror = f"Nothing was done, since something is mounted at {one_line(step.path)}"
            raise
        # Someone can save the file between the check and the swap. So check again in the holder, where nobody else
        # changes it, and swap back rather than lose their edit.
        if displaced_something_else(step, disk.state_in(holder, disk.name_of(step.slot))):
            _swap(reverse(step), folder, holder)
            return False
    return True


def _would_cut_off_a_writer(step: Step, folder: int) -> bool:
    if is_folder(step.before):
        with suppress(PermissionError):
            return has_writer_below(step.path)
    return bool(step.before or step.path.endswith(COMPANIONS)) and is_in_use_in(folder, disk.name_of(step.path))


def _swap(step: Step, folder: int, holder: int) -> None:
    name = disk.name_of(step.path)
    slot = disk.name_of(step.slot)
    if step.before and step.after:
        exchange(folder, name, holder, slot)
    elif step.before:
        rename_new(folder, name, holder, slot)
    else:
        rename_new(holder, slot, folder, name)


def _swap_piecewise(step: Step) -> bool:
    """Swap a folder that cannot be renamed, file by file. Return False if someone else has changed the folder.

    Moving gives each file a new ctime, so the ctimes are compared beforehand.
    """

    def fingerprint_without_ctimes(folder: str) -> str:
        return fingerprint(folder, ((path, replace(state, ctime=0)) for path, state in _files_below(folder)))

    if step.old_tree and fingerprint(step.path, disk.walk(step.path)) != step.old_tree:
        return False
    expected = fingerprint_without_ctimes(step.path)
    arriving = join(os.path.dirname(step.slot), TRANSIT + os.urandom(8).hex())
    if step.after:
        image.rename_no_replace(step.slot, arriving)
    image.move_piecewise(step.path, step.slot)
    if fingerprint_without_ctimes(step.slot) != expected:
        image.rename_no_replace(step.slot, step.path)
        return False
    if step.after:
        image.rename_no_replace(arriving, step.path)
    return True


def _files_below(folder: str) -> Iterable[tuple[str, State]]:
    return ((path, state) for path, state in disk.walk(folder) if not is_folder(state))


def displaced_something_else(step: Step, found: State | None) -> bool:
    """Return whether a step that was taken displaced something other than expected.

    `found` is what is now in its slot.
    """
    if not step.before or step.role == "move" or not found:
        return False
    if not looks_the_same(found, step.before):
        return True
    try:
        return bool(step.old_tree) and fingerprint(step.slot, disk.walk(step.slot)) != step.old_tree
    except PermissionError:
        return True
