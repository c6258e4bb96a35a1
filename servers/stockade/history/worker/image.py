"""Displacing files and folders that came with a container's image.

Overlayfs will not rename such a folder, and renaming such a file gives it a new inode if it has several names.
"""

import os
from contextlib import suppress

from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, State, is_folder
from stockade.worker.syscalls import file_system_type, rename_new
from stockade_policy.paths import join

_OVERLAYFS = 0x794C7630


def settle_inodes(entries: list[Entry]) -> None:
    """Give each file that is to be displaced the inode that it will keep, by which the history identifies it."""
    linked = [(entry, entry.before) for entry in entries if entry.before and entry.before.links > 1]
    linked = [(entry, state) for entry, state in linked if state.kind == "file"]
    linked = [(entry, state) for entry, state in linked if file_system_type(entry.path) == _OVERLAYFS]
    for entry, _ in linked:
        with suppress(OSError), disk.Opened(entry.path, disk.READ) as fd:
            status = os.fstat(fd)
            os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))  # any change copies it out of the image
    for entry, state in linked:
        now = disk.state_of(entry.path)
        if now and (now.kind, now.mode, now.size, now.mtime) == (state.kind, state.mode, state.size, state.mtime):
            entry.before = now


def move_piecewise(source: str, target: str) -> None:
    """Move a folder file by file, into new folders. If that fails, move the files back."""
    try:
        _move(source, target)
    except OSError:
        _move(target, source)
        raise


def rename_no_replace(source: str, target: str) -> None:
    """Rename, or raise `FileExistsError` if the new name exists."""
    with disk.parent_of(source) as folder, disk.parent_of(target) as other:
        rename_new(folder, disk.name_of(source), other, disk.name_of(target))


def _move(source: str, target: str) -> None:
    state = disk.state_of(source)
    if not state:
        return
    if not is_folder(state):
        rename_no_replace(source, target)
        return
    if not disk.state_of(target):
        disk.make(target, State("folder", 0o700))
    with disk.Opened(source, os.O_PATH) as folder, disk.with_owner_access(folder):
        for name in disk.names_in(source):
            _move(join(source, name), join(target, name))
    with disk.parent_of(source) as above:
        os.rmdir(disk.name_of(source), dir_fd=above)
    disk.set_mode(target, state.mode)
