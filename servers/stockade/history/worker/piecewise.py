"""Moving a folder that its file system will not rename. Overlayfs refuses that for a folder of a container's image."""

import os

from stockade.history.worker import disk
from stockade.history.worker.entries import State, is_folder
from stockade.worker.syscalls import rename_new
from stockade_policy.paths import join


def move(source: str, target: str) -> None:
    """File by file, into new folders. If that fails, they are moved back."""
    try:
        _move(source, target)
    except OSError:
        _move(target, source)
        raise


def rename(source: str, target: str) -> None:
    """Unless the new name exists."""
    with disk.parent_of(source) as folder, disk.parent_of(target) as other:
        rename_new(folder, disk.name_of(source), other, disk.name_of(target))


def _move(source: str, target: str) -> None:
    state = disk.state_of(source)
    if not state:
        return
    if not is_folder(state):
        rename(source, target)
        return
    if not disk.state_of(target):
        disk.make(target, State("folder", 0o700))
    with disk.Opened(source, os.O_PATH) as folder, disk.with_rights(folder):
        for name in disk.names_in(source):
            _move(join(source, name), join(target, name))
    with disk.parent_of(source) as above:
        os.rmdir(disk.name_of(source), dir_fd=above)
    disk.set_mode(target, state.mode)
