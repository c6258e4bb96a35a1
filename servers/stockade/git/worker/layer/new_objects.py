"""Bringing a call's new git and LFS objects into the repository. No existing object is replaced or removed."""

import os
import re
import stat
from contextlib import suppress

from stockade.calls.requests import Rename
from stockade.history.worker import disk
from stockade.history.worker.displaced import are_small
from stockade.history.worker.entries import Entry, State, is_folder
from stockade.history.worker.landing import Landing
from stockade.worker.loop import ask_monitor
from stockade_policy.paths import below, join, upwards

_OBJECT = re.compile(
    r"[0-9a-f]{2}/[0-9a-f]{38,62}"
    r"|pack/pack-[0-9a-f]+\.(pack|rev|idx)"
    r"|objects/[0-9a-f]{2}/[0-9a-f]{2}/[0-9a-f]{64}"  # LFS
)


def bring(landing: Landing, private: str, store: str, grants: tuple[str, ...]) -> list[tuple[Entry, str]]:
    """Prepare the private store's new objects to land. Returns each one's entry, and the path where it waits."""
    new = _missing(private, store)
    if not new:
        return []
    for folder in {os.path.dirname(name) for name in new}:
        _make_folder(join(private, folder), join(store, folder))
    holder = None if are_small(list(new.values())) else _rename_to_holder(landing, private, store, grants)
    if holder:
        slots = {name: join(holder, name) for name in new}
    else:
        holder = landing.reserve(store)
        os.mkdir(holder, 0o700)  # inside the store, so that the copies inherit a shared store's group
        slots = {name: join(holder, name.replace("/", "-")) for name in new}
        for name, state in new.items():
            disk.make(slots[name], state, join(private, name))
    names = sorted(new, key=lambda name: name.endswith(".idx"))  # git uses a pack as soon as it has an index
    return [(Entry(join(store, name), None, new[name]), slots[name]) for name in names]


def _missing(private: str, store: str) -> dict[str, State]:
    """Return the private objects that `store` lacks.

    An object that it has gets a new time, as git would give it. It may be unreferenced, and `git gc` prunes by age.
    """
    if not is_folder(disk.state_of(private)):
        return {}
    new = {}
    for path, state in disk.walk(private):
        name = below(path, private)
        if state.kind != "file" or not _OBJECT.fullmatch(name):
            continue
        if disk.state_of(join(store, name)):
            with suppress(OSError), disk.parent_of(join(store, name)) as folder:  # it can be another user's
                os.utime(disk.name_of(name), dir_fd=folder, follow_symlinks=False)
        else:
            new[name] = state
    return new


def _make_folder(template: str, path: str) -> None:
    """Create a folder with the mode of `template`. It stays if the landing fails, since another git may be using it."""
    if disk.state_of(path):
        return
    _make_folder(os.path.dirname(template), os.path.dirname(path))
    with suppress(FileExistsError), disk.parent_of(path) as parent:
        os.mkdir(disk.name_of(path), dir_fd=parent)
        inherited = os.fstat(parent).st_mode & stat.S_ISGID
        disk.set_mode(path, stat.S_IMODE(os.lstat(template).st_mode) | inherited)


def _rename_to_holder(landing: Landing, private: str, store: str, grants: tuple[str, ...]) -> str | None:
    """Rename the private store to a holder at the top of the grant, and return that. None if it must be copied."""
    status = os.lstat(store)
    if status.st_mode & stat.S_ISGID and status.st_gid != os.lstat(private).st_gid:
        return None  # a renamed file would keep its group
    mounts = disk.mount_points()
    top = next((above for above in upwards(store) if above in mounts or above in grants), None)
    if top is None or top not in grants:
        return None
    holder = landing.reserve(top)
    return holder if ask_monitor(Rename(private, holder)) else None
