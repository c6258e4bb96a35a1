"""One step of a landing: a path is swapped with its place in a holder, unless someone else has changed it."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from msgspec import Struct

from stockade.history.worker import disk
from stockade.history.worker.entries import State, is_folder
from stockade.history.worker.in_use import COMPANIONS, InUse, is_in_use_in, is_open_for_writing
from stockade.worker.syscalls import exchange, rename_new


class Step(Struct, frozen=True, array_like=True):
    path: str
    slot: str  # where the new entry waits, and where the old one goes
    before: State | None
    new_inode: int  # 0 if the path is only removed
    contents: str = ""  # a fingerprint of what a folder that is displaced must hold


def fingerprint(folder: str, contents: Iterable[tuple[str, State]]) -> str:
    rows = sorted((path[len(folder) :], state.inode, state.size, state.mtime) for path, state in contents)
    return hashlib.sha256(ascii(rows).encode()).hexdigest()


def take(step: Step, *, lenient: bool) -> bool:
    """False if someone else has changed the path. A step that has been taken already is left so.

    A file that another process is writing raises `InUse`. A `lenient` step gives False, and opens closed folders.
    """
    name = disk.name_of(step.path)
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(disk.parent_of(step.path))
            holder = stack.enter_context(disk.parent_of(step.slot))
        except OSError as error:
            if error.errno in disk.NOT_THERE:
                return False
            raise
        waiting = disk.state_in(holder, disk.name_of(step.slot))
        if (waiting.inode if waiting else 0) != step.new_inode:
            return True
        if disk.state_in(folder, name) != step.before:
            return False
        if _would_cut_off_a_writer(step, folder):
            if lenient:
                return False
            raise InUse(step.path)
        if lenient:
            stack.enter_context(disk.with_rights(folder))
            if is_folder(step.before):  # moving a folder changes its `..`
                stack.enter_context(disk.with_rights(stack.enter_context(disk.Opened(step.path, os.O_PATH))))
        try:
            _swap(step, folder, holder)
        except (FileExistsError, FileNotFoundError):
            return False
    # Only now can nobody change it any more, so only now is it certain what was displaced.
    if step.before and not _displaced_as_recorded(step):
        take_back(step)
        return False
    return True


def _would_cut_off_a_writer(step: Step, folder: int) -> bool:
    if is_folder(step.before):
        with suppress(PermissionError):
            return any(
                is_open_for_writing(path) for path, state in disk.below_folder(step.path) if state.kind == "file"
            )
    return bool(step.before or step.path.endswith(COMPANIONS)) and is_in_use_in(folder, disk.name_of(step.path))


def _swap(step: Step, folder: int, holder: int) -> None:
    name = disk.name_of(step.path)
    slot = disk.name_of(step.slot)
    if step.before and step.new_inode:
        exchange(folder, name, holder, slot)
    elif step.before:
        rename_new(folder, name, holder, slot)
    else:
        rename_new(holder, slot, folder, name)


def _displaced_as_recorded(step: Step) -> bool:
    if disk.state_of(step.slot) != step.before:
        return False
    return not step.contents or fingerprint(step.slot, disk.below_folder(step.slot)) == step.contents


def take_back(step: Step) -> None:
    mirrored = Step(step.slot, step.path, step.before, step.new_inode)
    with disk.parent_of(step.path) as folder, disk.parent_of(step.slot) as holder, disk.with_rights(folder):
        _swap(mirrored, holder, folder)
