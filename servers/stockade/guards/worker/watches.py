"""Manages the inotify watches on folders. The kernel allows only so many, and reports no changes on a remote disk."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from stockade.guards.worker import inotify
from stockade.worker.syscalls import file_system_type
from stockade_policy.paths import join, upwards

WATCH_LIMIT_DIVISOR = 4  # leave most of the user's watches free: the person's editor and the model's jobs need some too

# Every change to these passes through this kernel.
LOCAL_FILE_SYSTEMS = {
    0xEF53: "ext4", 0x58465342: "XFS", 0x9123683E: "Btrfs", 0x2FC12FC1: "ZFS", 0xF2F52010: "F2FS",
    0xCA451A4E: "bcachefs", 0x01021994: "tmpfs", 0x794C7630: "overlayfs", 0xF15F: "eCryptfs", 0x4D44: "FAT",
    0x2011BAB0: "exFAT", 0x7366746E: "NTFS", 0x73717368: "SquashFS", 0xE0F5E1E2: "EROFS",
}  # fmt: skip


class Event(NamedTuple):
    folder: str  # empty if the queue has overflowed
    name: str  # empty if it is about the folder itself
    mask: int
    cookie: int = 0


def allowance() -> int:
    return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // WATCH_LIMIT_DIVISOR


class Watches:
    def __init__(self, queue: int | None = None, most: int = 0) -> None:
        """Without a queue, no folder can be watched."""
        self._queue = queue
        self._max_watches = most
        self._watches: dict[str, int] = {}
        self._folders: dict[int, list[str]] = {}  # a mount can give one folder two paths
        self._is_local: dict[int, bool] = {}  # by device
        # A program can still read a folder that has been moved out of the grants, so its watch stays.
        self._former: dict[int, str] = {}  # watches of folders that are no longer in the tree, with their old paths
        self._outside: set[int] = set()  # the former watches whose folders may have left the grants
        self._written: set[int] = set()  # watches whose folders were written to after they left
        self._has_folder_moved_away = False
        self._released_paths: set[str] = set()

    def add(self, folder: str, device: int) -> bool:
        """Watch a folder. Return False if its changes will not be reported."""
        if folder in self._watches:
            return True
        if self._queue is None or len(self._watches) >= self._max_watches:
            return False
        if len(self._watches) + len(self._former) >= self._max_watches:
            self._release_former_watch(next(iter(self._former)))
        if device not in self._is_local:
            self._is_local[device] = file_system_type(folder) in LOCAL_FILE_SYSTEMS
        if not self._is_local[device] or (watch := inotify.add_watch(self._queue, folder)) is None:
            return False
        self._former.pop(watch, None)
        self._outside.discard(watch)
        self._watches[folder] = watch
        self._folders.setdefault(watch, []).append(folder)
        return True

    def remove(self, folder: str) -> None:
        watch = self._watches.pop(folder, None)
        if watch is not None:
            self._folders[watch].remove(folder)
            if not self._folders[watch]:
                del self._folders[watch]
                self._former[watch] = folder

    def _release_former_watch(self, watch: int) -> None:
        assert self._queue is not None
        self._released_paths.add(self._former.pop(watch))
        self._outside.discard(watch)
        inotify.remove_watch(self._queue, watch)

    def take_changed_elsewhere(self) -> set[str]:
        """Return the old paths of folders that have left the tree, and may have got new content since.

        Call this after the tree has been updated.
        """
        if self._has_folder_moved_away:
            self._outside = set(self._former)
            self._has_folder_moved_away = False
        for watch in self._written & self._former.keys():
            self._release_former_watch(watch)
        changed, self._released_paths, self._written = self._released_paths, set(), set()
        return changed

    def take_events(self, surveyed: Container[str]) -> Iterator[Event]:
        if self._queue is None:
            return
        moves = _Moves()
        for watch, mask, name, cookie in inotify.take_events(self._queue):
            if mask & inotify.OVERFLOW:
                yield Event("", "", mask)
            folders = self._folders.get(watch, ())
            is_away = bool(moves.away) and (watch in self._former or any(map(moves.is_away, folders)))
            if mask & (inotify.ARRIVED | inotify.MODIFIED) and (is_away or watch in self._outside):
                self._written.add(watch)
            for folder in folders:
                event = Event(folder, name, mask, cookie)
                if cookie and mask & inotify.IS_FOLDER and folder in surveyed and not is_away:
                    moves.note(event)
                yield event
            if mask & inotify.WATCH_ENDED:
                self._former.pop(watch, None)
                self._outside.discard(watch)
                for folder in self._folders.pop(watch, ()):
                    del self._watches[folder]
        self._has_folder_moved_away |= bool(moves.away)


class _Moves:
    """The renames of folders among the events that are read together. Their watches still go by the old paths."""

    def __init__(self) -> None:
        self.away: set[str] = set()  # old paths of the folders that have not arrived in a surveyed folder
        self._by_cookie: dict[int, str] = {}
        self._old_paths: dict[str, str] = {}

    def note(self, event: Event) -> None:
        path = join(event.folder, event.name)
        if event.mask & inotify.LEFT:
            self._by_cookie[event.cookie] = self._old_paths.pop(path, path)
            self.away.add(self._by_cookie[event.cookie])
        elif event.cookie in self._by_cookie:
            self._old_paths[path] = self._by_cookie[event.cookie]
            self.away.discard(self._old_paths[path])

    def is_away(self, folder: str) -> bool:
        return not self.away.isdisjoint(upwards(folder))
