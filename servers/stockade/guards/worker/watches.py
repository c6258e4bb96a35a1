"""Which folders the kernel tells us about. It has only so many watches, and hears nothing from a remote disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stockade.guards import inotify
from stockade.worker.syscalls import file_system_type

SHARE_OF_WATCHES = 4  # we take at most one in so many: the person's editor and the model's jobs need them too

# Every change to these passes through this kernel.
_LOCAL_FILE_SYSTEMS = {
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
    return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // SHARE_OF_WATCHES


class Watches:
    def __init__(self, queue: int | None = None, most: int = 0) -> None:
        """Without a queue, no folder can be watched."""
        self._queue = queue
        self._most = most
        self._watches: dict[str, int] = {}
        self._folders: dict[int, list[str]] = {}  # a mount can give one folder two paths
        self._is_local: dict[int, bool] = {}  # by device

    def add(self, folder: str, device: int) -> bool:
        """False if its changes will not be reported."""
        if folder in self._watches:
            return True
        if self._queue is None or len(self._watches) >= self._most:
            return False
        if device not in self._is_local:
            self._is_local[device] = file_system_type(folder) in _LOCAL_FILE_SYSTEMS
        if not self._is_local[device] or (watch := inotify.add_watch(self._queue, folder)) is None:
            return False
        self._watches[folder] = watch
        self._folders.setdefault(watch, []).append(folder)
        return True

    def remove(self, folder: str) -> None:
        watch = self._watches.pop(folder, None)
        if watch is not None and self._queue is not None:
            self._folders[watch].remove(folder)
            if not self._folders[watch]:
                del self._folders[watch]
                inotify.remove_watch(self._queue, watch)

    def take_events(self) -> Iterator[Event]:
        for watch, mask, name, cookie in inotify.take_events(self._queue) if self._queue is not None else ():
            if mask & inotify.OVERFLOW:
                yield Event("", "", mask)
            for folder in self._folders.get(watch, ()):
                yield Event(folder, name, mask, cookie)
