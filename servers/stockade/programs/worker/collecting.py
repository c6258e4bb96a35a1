"""Copies what a running program has changed into a second layer, which is then judged and landed like any other.

The live layer itself is never judged, since the program could change it between the judging and the landing.
"""

import os
import sqlite3
import stat
from collections.abc import Container, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from msgspec.structs import replace

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.guards.worker.tree import MAX_DEPTH
from stockade.history.steps import Layer
from stockade.history.worker import disk, layer
from stockade.history.worker.entries import state_from
from stockade.history.worker.in_use import COMPANIONS, database_kind, is_in_use, is_open_for_writing, with_companions
from stockade.programs.worker.fingerprints import (
    ABSENT,
    SyncedVersion,
    database_of,
    fingerprint_of,
    inode_and_size,
    is_folder,
    logs_of,
    status_of,
    was_copied_up,
)
from stockade.programs.worker.sync_state import SyncState
from stockade_policy.builtin import TRANSIT
from stockade_policy.paths import below, join, upwards
from stockade_sandbox.layers import OPAQUE

DATABASE_TRIES = 5

_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)  # a program's pipes and sockets stay its own


class Change(NamedTuple):
    path: str
    place: str  # where the entry lies in the layer's upper folder
    status: os.stat_result | None  # None if it was deleted


class Collector:
    def __init__(self, sync_state: SyncState, *, has_history: bool) -> None:
        self._has_history = has_history
        self._sync_state = sync_state
        self._collected: dict[str, tuple[SyncedVersion, os.stat_result | None]] = {}  # each with the status of its copy
        self._began = 0
        self._held_back: set[str] = set()
        self._synced_names: dict[str, list[str]] = {}  # by folder, the synced names that exist in the layer

    def changes(self) -> list[Change]:
        """Return the changes that are ready to land. Each folder comes before its contents."""
        found: list[Change] = []
        self._synced_names = {}
        for path, known in self._sync_state.synced.items():
            if known.own != ABSENT:
                folder, _, name = path.rpartition("/")
                self._synced_names.setdefault(folder, []).append(name)
        for root, upper in self._sync_state.uppers.items():
            found += self._changes_in(root, upper, is_opaque=False, depth=1)
        staying = self._sync_state.contested | self._held_back
        return [change for change in found if change.path not in staying and not self._must_wait(change)]

    def hold_back_open_files(self) -> set[str]:
        """Keep files that are open for writing from landing, and return their paths.

        They may be half written. Databases are exempt, since a consistent copy of one can be made at any moment.
        """
        opened = (change for change in self.changes() if is_open_for_writing(change.place))
        self._held_back |= {change.path for change in opened if not database_kind(change.place)}
        return self._held_back

    def _must_wait(self, change: Change) -> bool:
        """Return whether the change is an open database that cannot land yet.

        An overlay gives a file another inode number once the host's original is deleted, and SQLite then refuses to
        write. So an open database lands only where the history takes the original by a rename.
        """
        host = status_of(change.path) if change.status else None
        if not change.status or not host or (self._has_history and host.st_dev == change.status.st_dev):
            return False
        place = change.place
        return database_kind(place) == "journal" and was_copied_up(place) and is_open_for_writing(place)

    def _changes_in(self, path: str, place: str, *, is_opaque: bool, depth: int) -> Iterator[Change]:
        try:
            with disk.Opened(place, disk.LIST) as folder:
                is_opaque = is_opaque or OPAQUE in os.listxattr(folder)
                listing = _listing(folder)
        except OSError as error:
            if error.errno in disk.NOT_THERE:
                return
            raise Failure(f"{one_line(path)} cannot be read in the layer: {error.strerror}.") from None
        # Deleting an entry that exists only in the layer leaves no whiteout, so look at the synced names too.
        listing = dict.fromkeys(self._synced_names.get(path, ())) | listing
        if is_opaque and path not in self._sync_state.hidden and path not in self._sync_state.sealed:
            listing |= dict.fromkeys(self._names_lost_with_folder(path, listing))
        for name, status in listing.items():
            inner, inner_place = join(path, name), join(place, name)
            if name.startswith(TRANSIT) or inner in self._sync_state.uppers or _is_companion(place, name):
                continue
            if status and stat.S_ISDIR(status.st_mode) and depth <= MAX_DEPTH:
                if self._is_new_folder(inner, status):
                    yield Change(inner, inner_place, status)
                yield from self._changes_in(inner, inner_place, is_opaque=is_opaque, depth=depth + 1)
                continue
            if not status and inner in self._sync_state.hidden:
                continue
            has_logs = f"{name}-wal" in listing or f"{name}-journal" in listing
            fingerprint = fingerprint_of(inner_place, status, has_logs=has_logs)
            if (not status or stat.S_IFMT(status.st_mode) in _KINDS) and self._sync_state.differs(
                inner, inner_place, fingerprint
            ):
                yield Change(inner, inner_place, status)

    def _names_lost_with_folder(self, folder: str, listing: Container[str]) -> list[str]:
        """Return the host's names that the program deleted by replacing their folder.

        Once there are none, the folder counts as sealed: whatever the host adds there later is fed, and so synced.
        """
        names = []
        with suppress(OSError):
            names = [name for name in disk.names_in(folder) if name not in listing]
        names = [name for name in names if join(folder, name) not in self._sync_state.synced]
        if not names:
            self._sync_state.sealed.add(folder)
        return names

    def _is_new_folder(self, path: str, status: os.stat_result) -> bool:
        """Return whether the folder is new or has a new mode, rather than being in the layer only for its contents."""
        if known := self._sync_state.synced.get(path):
            return known.own != (status.st_mode,)
        host = status_of(path)
        if path in self._sync_state.hidden or (host and host.st_mode == status.st_mode):
            self._sync_state.synced[path] = SyncedVersion((status.st_mode,), fingerprint_of(path, host))
            return False
        return True

    def pending_bytes(self) -> int:
        return sum(layer.weight(each.status) if each.status else layer.BLOCK for each in self.changes())

    def own_bytes(self) -> int:
        """Return the size of the layer, less what it has in common with the grants."""
        marks = [known.own for known in self._sync_state.synced.values() if known.own != ABSENT]
        files = dict(inode_and_size(fingerprint) for fingerprint in marks if not is_folder(fingerprint))
        free = {inode: size + layer.BLOCK for inode, size in files.items()}
        return layer.measure(self._sync_state.layer, free) - layer.BLOCK * sum(map(is_folder, marks))

    def collect(self, target: Layer) -> Layer:
        self._collected = {}
        self._began = target.started
        uppers = layer.uppers(target)
        modes: dict[str, int] = {}  # applied last, since a mode may close a folder
        for root, upper in uppers.items():
            os.makedirs(upper, 0o700)
            modes[upper] = os.lstat(root).st_mode
        for change in self.changes():
            root = self._sync_state.root_of(change.path)
            copy = join(uppers[root], below(change.path, root))
            try:
                self._make_parents(os.path.dirname(change.path), os.path.dirname(copy), modes)
                self._copy(change, copy, modes)
            except OSError as error:
                # If the entry is gone, the program has just moved it, and the next collection finds it.
                if error.errno not in disk.NOT_THERE:
                    raise
        for folder, mode in reversed(modes.items()):
            os.chmod(folder, stat.S_IMODE(mode))
        return replace(target, displaced=frozenset(self._sync_state.displaced))

    def _make_parents(self, path: str, copy: str, modes: dict[str, int]) -> None:
        if copy not in modes:
            self._make_parents(os.path.dirname(path), os.path.dirname(copy), modes)
            host = status_of(path)
            model = host if host and stat.S_ISDIR(host.st_mode) else os.lstat(self._sync_state.place_of(path))
            os.mkdir(copy, 0o700)
            modes[copy] = model.st_mode

    def _copy(self, change: Change, copy: str, modes: dict[str, int]) -> None:
        path, place, status = change
        version = self._sync_state.version(
            place, status
        )  # before the copy, so that a change during it is seen next time
        if not status:
            layer.make_whiteout(copy)
        elif stat.S_ISDIR(status.st_mode):
            os.mkdir(copy, 0o700)
            modes[copy] = status.st_mode
            if not is_folder(fingerprint_of(path, status_of(path))):
                self._sync_state.seal(path)
        elif stat.S_ISLNK(status.st_mode):
            with disk.parent_of(place) as folder:
                os.symlink(os.readlink(disk.name_of(place), dir_fd=folder), copy)
        elif not database_kind(place):
            disk.make(copy, state_from(status), place)
        elif not _copy_database(path, place, copy):
            return
        self._collected[path] = version, status_of(copy)

    def landed(self) -> list[str]:
        """Mark what was collected as synced. Return the paths at which the host has kept its own version.

        The caller must feed those paths. Otherwise the program's next change there would land on top of a version that
        the host never had.
        """
        synced = self._sync_state.synced
        kept = []
        removed_folders = set()
        for path, (version, copy) in self._collected.items():
            host = status_of(path)
            earlier = synced.get(path)
            is_kept = bool(host) and not _is_alike(host, copy)
            if is_kept and host and copy and host.st_ctime_ns <= self._began:
                if database_kind(path) and is_in_use(path):  # its new rows land once the other process has closed it
                    continue
                is_kept = not is_in_use(self._sync_state.place_of(path))
            synced[path] = version._replace(host=None if is_kept else fingerprint_of(path, host))
            if is_kept:
                kept.append(path)
            if earlier and is_folder(earlier.own) and not is_folder(version.own):
                removed_folders.add(path)
        if removed_folders:
            for path in list(synced):
                if not removed_folders.isdisjoint(upwards(os.path.dirname(path))):
                    del synced[path]
        self._collected = {}
        self._sync_state.displaced.clear()
        return kept


def _listing(folder: int) -> dict[str, os.stat_result | None]:
    """Return the status of each name in the folder, or None for a whiteout."""
    found: dict[str, os.stat_result | None] = {}
    for name in os.listdir(folder):
        with suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=folder)
            found[name] = None if layer.is_whiteout(status) else status
    return found


def _is_companion(folder: str, name: str) -> bool:
    return database_of(join(folder, name)) != join(folder, name)


def _is_alike(host: os.stat_result | None, copy: os.stat_result | None) -> bool:
    if not host or not copy:
        return host is copy
    if stat.S_ISREG(host.st_mode):
        return (host.st_size, host.st_mtime_ns) == (copy.st_size, copy.st_mtime_ns)
    return stat.S_IFMT(host.st_mode) == stat.S_IFMT(copy.st_mode)


def _copy_database(path: str, place: str, copy: str) -> bool:
    """Copy a SQLite database's committed content as one file. Return False if the program never pauses its writing."""
    for _ in range(DATABASE_TRIES):
        before = fingerprint_of(place, status_of(place))
        parts = {part: os.lstat(part) for part in (place, *logs_of(place))}
        for part in parts:
            with suppress(FileNotFoundError):
                disk.make(copy + part.removeprefix(place), state_from(parts[part]), part)
        if fingerprint_of(place, status_of(place)) == before:
            break
        for each in with_companions(copy):
            disk.remove(each)
    else:
        return False
    if len(parts) > 1:
        with suppress(sqlite3.Error), closing(sqlite3.connect(copy)) as database:
            database.execute("PRAGMA schema_version")  # opening applies the logs, and closing removes them
        newest = max(status.st_mtime_ns for status in parts.values())
        os.utime(copy, ns=(newest, newest))
    for ending in COMPANIONS:
        if not os.path.lexists(copy + ending) and os.path.lexists(path + ending):
            layer.make_whiteout(copy + ending)
    return True
