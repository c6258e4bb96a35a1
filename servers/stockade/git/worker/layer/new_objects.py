"""Bringing a call's new objects, git's and LFS's, into the repository. None that is there is replaced or removed."""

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
    """Each object of the private store that `store` lacks, with the place where it now waits to land."""
    new = _missing(private, store)
    if not new:
        return []
    for folder in {os.path.dirname(name) for name in new}:
        _make_folder(join(private, folder), join(store, folder))
    if are_small(list(new.values())) or not (holder := _renamed(landing, private, store, grants)):
        os.mkdir(holder := landing.reserve(store), 0o700)  # it hands a shared store's group down to the copies
        for name, state in new.items():
            os.makedirs(os.path.dirname(join(holder, name)), 0o700, exist_ok=True)
            disk.make(join(holder, name), state, join(private, name))
    names = sorted(new, key=lambda name: name.endswith(".idx"))  # git uses a pack as soon as it has an index
    return [(Entry(join(store, name), None, new[name]), join(holder, name)) for name in names]


def _missing(private: str, store: str) -> dict[str, State]:
    """One that the store has gets a new time, as from git. It may be unreferenced, and `git gc` goes by its age."""
    new = {}
    for path, state in disk.below_folder(private) if is_folder(disk.state_of(private)) else ():
        name = below(path, private)
        if state.kind != "file" or not _OBJECT.fullmatch(name):
            continue
        if disk.state_of(join(store, name)):
            with suppress(OSError), disk.parent_of(join(store, name)) as folder:  # it can be another user's
                os.utime(disk.name_of(name), dir_fd=folder, follow_symlinks=False)
        else:
            new[name] = state
    return new


def _make_folder(model: str, path: str) -> None:
    """With the mode that git gave `model`. It stays if the landing fails, since another git may be using it by then."""
    if disk.state_of(path):
        return
    _make_folder(os.path.dirname(model), os.path.dirname(path))
    with suppress(FileExistsError), disk.parent_of(path) as parent:
        os.mkdir(disk.name_of(path), dir_fd=parent)
        inherited = os.fstat(parent).st_mode & stat.S_ISGID
        disk.set_mode(path, stat.S_IMODE(os.lstat(model).st_mode) | inherited)


def _renamed(landing: Landing, private: str, store: str, grants: tuple[str, ...]) -> str | None:
    """The private store as a holder at the top of the grant, if that can be done without copying."""
    status = os.lstat(store)
    if status.st_mode & stat.S_ISGID and status.st_gid != os.lstat(private).st_gid:
        return None  # a renamed file would keep its group
    mounts = disk.mount_points()
    top = next((above for above in upwards(store) if above in mounts or above in grants), None)
    if top is None or top not in grants:
        return None
    holder = landing.reserve(top)
    return holder if ask_monitor(Rename(private, holder)) else None
