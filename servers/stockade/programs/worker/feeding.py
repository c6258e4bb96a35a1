"""Copies ("feeds") what has changed in the grants into a live layer.

An overlay does not follow changes to its lower folder, and tells no file watcher of them. So each change is repeated
through the overlay. The program controls that tree, so no link in it is followed.
"""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from stockade.guards.worker.links import in_dependency_folder, leads_into_dependencies
from stockade.guards.worker.tree import MAX_DEPTH
from stockade.history.worker import disk
from stockade.history.worker.in_use import database_kind, is_in_use, with_companions
from stockade.programs.steps import Fed, Feeding, LiveSetup
from stockade.programs.worker.fingerprints import (
    SETTLED_NS,
    database_of,
    fingerprint_of,
    has_synced_content,
    status_of,
    was_copied_up,
)
from stockade.programs.worker.sync_state import SyncState
from stockade.worker.syscalls import open_beneath
from stockade_policy.builtin import TRANSIT
from stockade_policy.files import Files
from stockade_policy.model import MB
from stockade_policy.paths import below, join, upwards

MAX_NOTIFY_COPY_BYTES = 8 * MB  # a larger file that the program already sees is not copied just to notify its watcher
NEVER = 1 << 63  # a time that is later than any change

_SOURCE = os.O_RDONLY | os.O_NONBLOCK


class Feeder:
    def __init__(self, setup: LiveSetup, sync_state: SyncState) -> None:
        self._views = setup.views | {root: os.open(sync_state.uppers[root], disk.LIST) for root in setup.layer.copies}
        self._bound = set(setup.bound)
        self._sync_state = sync_state
        self._files = setup.files
        self._started = sync_state.layer.started - SETTLED_NS
        self._fed_until = self._started
        self._overwritten: list[str] = []
        self._failed: set[str] = set()
        self._channel = setup.channel
        self._arrived: set[str] = set()
        self._touched: set[str] = set()  # folders that may have been removed or replaced
        self._is_removing = False  # while this is set, the host counts as empty

    def feed(self, files: Files, feeding: Feeding) -> Fed:
        self._files = files
        self._overwritten = []
        began = time.time_ns() - SETTLED_NS
        paths = sorted({*feeding.changed, *self._sync_state.contested, *self._failed})
        self._failed = set()
        self._touched = set()
        self._arrived = set(feeding.arrived)
        gone = {path for path in paths if not status_of(path)}
        # Removals come first, and the contents of a folder before the folder.
        for path in sorted(gone, reverse=True):
            self._feed_path(path, self._started, NEVER)
        for path in paths:
            if path not in gone:
                self._feed_path(path, self._started, NEVER)
        if feeding.lost_track:
            for root in self._views:
                self._feed_contents(root, self._fed_until, depth=0)
                if os.lstat(root).st_ctime_ns >= self._fed_until:
                    self._touched.add(root)
        if self._touched:
            self._refresh_stale_folders(sorted(self._touched))
        self._fed_until = began
        return Fed(self._overwritten, self._sync_state.contested)

    def _refresh_stale_folders(self, folders: list[str]) -> None:
        """Make the overlay look these folders up again.

        An overlay holds on to a folder that the host has removed or replaced, and then cannot even remove it.
        """
        dead = {folder for folder in folders if not self._notify_watchers(folder)}
        self._forget_lookups()
        for folder in folders:
            if folder in dead and not leads_into_dependencies(self._files, folder):
                self._is_removing = True  # remove the folder and make it again, so that a watcher starts on the new one
                self._feed_path(folder, NEVER, NEVER)
                self._is_removing = False
                self._arrived.add(folder)
            self._feed_path(folder, NEVER, NEVER)

    def _forget_lookups(self) -> None:
        if self._channel is not None:
            os.write(self._channel, b".")
            os.read(self._channel, 1)

    def _is_old(self, path: str, host: os.stat_result) -> bool:
        """Whether the host has had this very entry at this path since before the program started."""
        return host.st_ctime_ns < self._started and self._arrived.isdisjoint(upwards(path))

    def _notify_watchers(self, folder: str) -> bool:
        """Make the program's watcher list the folder again.

        Return False if the folder has gone stale and lists nothing.
        """
        name = TRANSIT + os.urandom(8).hex()
        with suppress(OSError), self._in_view(folder) as fd:
            os.mknod(name, dir_fd=fd)
            try:
                with os.scandir(fd) as listing:
                    return any(listing)
            finally:
                os.unlink(name, dir_fd=fd)
        return True

    @contextmanager
    def _in_view(self, folder: str) -> Iterator[int]:
        root = self._sync_state.root_of(folder)
        fd = open_beneath(self._views[root], below(folder, root) or ".", os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield fd
        finally:
            os.close(fd)

    def _status_in_view(self, path: str) -> os.stat_result | None:
        """Return the status of `path` as the program sees it."""
        with suppress(OSError), self._in_view(os.path.dirname(path)) as folder:
            return os.lstat(disk.name_of(path), dir_fd=folder)
        return None

    def _feed_path(self, path: str, since: int, inner_since: int, depth: int = 0) -> None:
        """Bring one path up to date in the layer.

        A change made at or after `since` is repeated even if the program already sees it, so that its watcher fires.
        `inner_since` is the same bound for the contents of a folder.
        """
        if depth > MAX_DEPTH or path in self._views or not self._sync_state.root_of(path):
            return
        path = min(database_of(path), self._database_in_layer(path), key=len)
        host = None if self._is_removing else status_of(path)
        seen = self._status_in_view(path)
        status = host or seen
        may_be_folder = not status or not stat.S_ISREG(status.st_mode)
        if path in self._bound or self._files.denial_for(path, "read", may_be_folder):
            return
        if seen and stat.S_ISDIR(seen.st_mode) and self._may_be_stale(path, host, since):
            self._touched.add(path)
        try:
            if host and stat.S_ISDIR(host.st_mode):
                self._feed_folder(path, host, since)
                self._feed_contents(path, inner_since, depth)
            else:
                self._feed_non_folder(path, host, since, depth)
        except OSError:  # the program has closed or moved a folder, or the disk is full
            self._failed.add(path)

    def _may_be_stale(self, folder: str, host: os.stat_result | None, since: int) -> bool:
        """Whether the overlay may show a folder of the host's that is no longer there."""
        if host and stat.S_ISDIR(host.st_mode):
            return host.st_ctime_ns >= since and folder not in self._sync_state.sealed
        place = self._sync_state.place_of(folder)
        return not os.path.lexists(place) or was_copied_up(place)

    def _database_in_layer(self, path: str) -> str:
        place = self._sync_state.place_of(path)
        return path if database_of(place) == place else with_companions(path)[0]

    def _feed_contents(self, path: str, since: int, depth: int) -> None:
        names: set[str] = set()
        with suppress(OSError):
            names.update(disk.names_in(path))
        with suppress(OSError), self._in_view(path) as folder:
            names.update(os.listdir(folder))
        for name in names:
            self._feed_path(join(path, name), since, since, depth + 1)

    def _feed_folder(self, path: str, host: os.stat_result, since: int) -> None:
        if since == self._fed_until and host.st_ctime_ns >= since and host.st_ctime_ns != host.st_mtime_ns:
            self._arrived.add(path)  # without inotify events, only these times show that it may have been moved
        known = self._sync_state.synced.get(path)
        if known and known.host == fingerprint_of(path, host):
            return
        seen = self._status_in_view(path)
        is_there = bool(seen and stat.S_ISDIR(seen.st_mode))
        is_recent = host.st_ctime_ns >= since and not in_dependency_folder(self._files, path)
        is_old = self._is_old(path, host)
        if not known and ((is_there and not is_recent) or (is_old and self._is_changed_by_program(path))):
            return
        with self._parent(path) as parent:
            name = disk.name_of(path)
            if seen and not is_there:
                self._note_overwrite(path)
                os.unlink(name, dir_fd=parent)
            if not is_there:
                os.mkdir(name, 0o700, dir_fd=parent)
                self._sync_state.seal(path)
            with self._in_view(path) as folder:
                os.fchmod(folder, stat.S_IMODE(host.st_mode))
        self._notify_watchers(os.path.dirname(path))
        self._sync_state.mark_synced(path, fingerprint_of(path, host))

    def _feed_non_folder(self, path: str, host: os.stat_result | None, since: int, depth: int) -> None:
        """Feed a path at which the host has a file, a link or nothing."""
        sync_state = self._sync_state
        known = sync_state.synced.get(path)
        fingerprint = fingerprint_of(path, host)
        if known and known.host == fingerprint:
            return
        if host and not stat.S_ISREG(host.st_mode) and not stat.S_ISLNK(host.st_mode):
            return
        seen = self._status_in_view(path)
        place = sync_state.place_of(path)
        if not known and self._needs_nothing(path, place, host, seen, since):
            return
        if is_in_use(place):
            if host and known and has_synced_content(known, path, fingerprint):
                disk.set_mode(place, host.st_mode & 0o777)
                sync_state.synced[path] = known._replace(host=fingerprint)
            else:
                sync_state.contested.add(path)
            return
        sync_state.contested.discard(path)
        if seen and stat.S_ISDIR(seen.st_mode):
            if not self._remove_folder(path, depth):
                return
            seen = None
        self._note_overwrite(path)
        companions = with_companions(path)[1:] if database_kind(path) or database_kind(place) else []
        for companion in companions:
            self._write(companion, status_of(companion), self._status_in_view(companion), in_place=False)
        was = known.host if known else seen and fingerprint_of(path, seen, has_logs=False)
        is_same_file = bool(host and was and was[:2] == (host.st_mode, host.st_ino))
        self._write(path, host, seen, in_place=is_same_file)
        sync_state.mark_synced(path, fingerprint)

    def _needs_nothing(
        self, path: str, place: str, host: os.stat_result | None, seen: os.stat_result | None, since: int
    ) -> bool:
        """Return whether a path that has never been synced can be left as it is."""
        if self._is_changed_by_program(path):
            return self._is_old(path, host) if host else not was_copied_up(place)
        if not host or not seen:
            if not host and not seen and since != NEVER:  # a watcher may have listed its name
                self._notify_watchers(os.path.dirname(path))
            return host is seen
        if (host.st_ino, host.st_ctime_ns) != (seen.st_ino, seen.st_ctime_ns):
            return False
        return (
            host.st_ctime_ns < since or host.st_size > MAX_NOTIFY_COPY_BYTES or in_dependency_folder(self._files, path)
        )

    def _is_changed_by_program(self, path: str) -> bool:
        """Whether the program has written or deleted the path, or has replaced a folder above it."""
        return os.path.lexists(self._sync_state.place_of(path)) or self._sync_state.is_cut_off(path)

    def _note_overwrite(self, path: str) -> None:
        """Before the host's version replaces the layer's, note whether a change of the program's is lost."""
        place = self._sync_state.place_of(path)
        status = status_of(place)
        if status and self._sync_state.differs(path, place, fingerprint_of(place, status)):
            self._overwritten.append(path)
            self._sync_state.displaced.add((status.st_size, status.st_mtime_ns))

    def _remove_folder(self, path: str, depth: int) -> bool:
        """Remove a folder from the layer.

        Return False if it holds the program's files, and so will land as a new one.
        """
        self._feed_contents(path, NEVER, depth)
        self._sync_state.synced.pop(path, None)
        self._sync_state.sealed.discard(path)
        with suppress(OSError), self._in_view(os.path.dirname(path)) as parent:
            os.rmdir(disk.name_of(path), dir_fd=parent)
            return True
        return False

    @contextmanager
    def _parent(self, path: str) -> Iterator[int]:
        """Open the parent folder in the program's view, making it again if the program has removed it."""
        folder = os.path.dirname(path)
        if folder not in self._views and not self._status_in_view(folder):
            with self._parent(folder) as above:
                os.mkdir(disk.name_of(folder), stat.S_IMODE(os.lstat(folder).st_mode), dir_fd=above)
            self._sync_state.seal(folder)
        with self._in_view(folder) as fd:
            yield fd

    def _write(self, path: str, host: os.stat_result | None, seen: os.stat_result | None, *, in_place: bool) -> None:
        """Write the host's version into the program's view.

        Do it in place or by a rename, as the host did: a program may be following the file, or have the old one mapped.
        """
        if not host and not seen:
            return
        name = disk.name_of(path)
        with self._parent(path) as parent:
            if not host:
                os.unlink(name, dir_fd=parent)
            elif in_place and seen and stat.S_ISREG(seen.st_mode) and seen.st_mode & stat.S_IWUSR:
                _copy(path, host, parent, name, flags=0)
            else:
                draft = TRANSIT + os.urandom(8).hex()
                try:
                    if stat.S_ISLNK(host.st_mode):
                        os.symlink(os.readlink(path), draft, dir_fd=parent)
                    else:
                        _copy(path, host, parent, draft, os.O_CREAT | os.O_EXCL)
                    os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
                finally:
                    with suppress(FileNotFoundError):
                        os.unlink(draft, dir_fd=parent)


def _copy(source: str, host: os.stat_result, folder: int, name: str, flags: int) -> None:
    with ExitStack() as stack:
        original = stack.enter_context(disk.Opened(source, _SOURCE))
        copy = os.open(name, flags | os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder)
        stack.callback(os.close, copy)
        disk.copy_content(original, copy)
        os.fchmod(copy, host.st_mode & 0o777)
        os.utime(copy, ns=(host.st_atime_ns, host.st_mtime_ns))
