"""What a live layer and the grants last agreed on, so that a change on either side can be told from its echo."""

import hashlib
import os
import stat
import time
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from stockade.history.steps import Layer
from stockade.history.worker import disk, layer
from stockade.history.worker.in_use import COMPANIONS, database_kind, is_open_for_writing, with_companions
from stockade_policy.paths import below, join, upwards, within

SETTLED_NS = 20 * 10**6  # two changes closer than this can leave the same time

Mark = tuple[int, ...]  # tells two versions of an entry apart
ABSENT: Mark = ()


class Agreed(NamedTuple):
    own: Mark  # in the layer
    host: Mark | None  # None if it is not known
    digest: bytes = b""  # of the layer's file, if that could change without changing its mark


def status_of(path: str) -> os.stat_result | None:
    """None also for a whiteout, and if a link or a file stands where a folder above should be."""
    with suppress(OSError), disk.Opened(path, os.O_PATH | os.O_NOFOLLOW) as fd:
        status = os.fstat(fd)
        return None if layer.is_whiteout(status) else status
    return None


def was_copied_up(place: str) -> bool:
    """Whether an entry of a layer began as the host's."""
    with suppress(OSError):
        return "user.overlay.origin" in os.listxattr(place, follow_symlinks=False)
    return False


def database_of(path: str) -> str:
    """The SQLite database whose companion this is, or else the path itself."""
    database = with_companions(path)[0]
    return database if path.endswith(COMPANIONS) and database_kind(database) else path


def logs_of(database: str) -> list[str]:
    """The companions that hold a part of its content."""
    found = ((path, status_of(path)) for path in (f"{database}-wal", f"{database}-journal"))
    return [path for path, status in found if status and stat.S_ISREG(status.st_mode) and status.st_size]


def mark_of(path: str, status: os.stat_result | None, *, has_logs: bool = True) -> Mark:
    if not status:
        return ABSENT
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    mark: Mark = status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    for log in logs_of(path) if has_logs else ():
        mark += mark_of(log, status_of(log), has_logs=False)
    return mark


def is_folder(mark: Mark) -> bool:
    return bool(mark) and stat.S_ISDIR(mark[0])


def inode_and_size(mark: Mark) -> tuple[int, int]:
    return mark[1], mark[2]


def _digest(place: str) -> bytes:
    digest = hashlib.sha256()
    for path in (place, *logs_of(place)):
        with (
            suppress(OSError),
            disk.Opened(path, os.O_RDONLY | os.O_NONBLOCK) as fd,
            open(fd, "rb", 0, closefd=False) as file,
        ):
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def has_agreed_content(known: Agreed, path: str, mark: Mark) -> bool:
    """Whether the host's file has only got another mode or time."""
    was = known.host
    if not was or was[1:3] != mark[1:3] or is_folder(was):
        return False
    is_new_mode = was[0] != mark[0] and (was[3], was[5:]) == (mark[3], mark[5:])
    return is_new_mode or _digest(path) == known.digest


class Ledger:
    def __init__(self, own: Layer) -> None:
        self.layer = own
        self.uppers = layer.uppers(own)
        self.hidden = set(own.hidden)
        self.agreed: dict[str, Agreed] = {}  # by path; one that is not here shows the host's, or is the program's
        self.contested: set[str] = set()  # changed on the host while the program had its own version open
        self.displaced: set[tuple[int, int]] = set()  # the size and time of each file that gave way since a landing
        self.sealed: set[str] = set()  # folders that show nothing of the host's, so all in them is agreed on or new

    def seal(self, path: str) -> None:
        """Keep a folder that began in the layer from merging with the host's, which would leave its watchers deaf."""
        with disk.Opened(self.place_of(path), disk.LIST) as folder, disk.with_rights(folder):
            os.setxattr(folder, layer.OPAQUE, b"y")
        self.sealed.add(path)

    def root_of(self, path: str) -> str:
        """Empty if the layer does not cover the path."""
        return max((root for root in self.uppers if within(path, root)), key=len, default="")

    def place_of(self, path: str) -> str:
        root = self.root_of(path)
        return join(self.uppers[root], below(path, root))

    def is_cut_off(self, path: str) -> bool:
        """Whether the program has deleted or replaced a folder above the path."""
        root = self.root_of(path)
        above = list(takewhile(lambda folder: folder != root, upwards(os.path.dirname(path))))
        if not self.sealed.isdisjoint(above):  # the program has met nothing there that is not agreed on
            return False
        for folder in above:
            place = self.place_of(folder)
            with suppress(OSError):
                if not stat.S_ISDIR(os.lstat(place).st_mode) or layer.OPAQUE in os.listxattr(
                    place, follow_symlinks=False
                ):
                    return True
        return False

    def version(self, place: str, status: os.stat_result | None) -> Agreed:
        """Of the layer's entry. A write through a mapping changes no time, so an open file is hashed."""
        mark = mark_of(place, status)
        if status and stat.S_ISREG(status.st_mode):
            is_recent = time.time_ns() - status.st_ctime_ns < SETTLED_NS
            if is_recent or is_open_for_writing(place):
                return Agreed(mark, None, _digest(place))
        return Agreed(mark, None)

    def agree(self, path: str, host: Mark) -> None:
        place = self.place_of(path)
        self.agreed[path] = self.version(place, status_of(place))._replace(host=host)

    def differs(self, path: str, place: str, mark: Mark) -> bool:
        """Whether the layer's entry is another than the one that was agreed on."""
        known = self.agreed.get(path)
        if not known or known.own != mark:
            return True
        if not known.digest:
            return False
        now = self.version(place, status_of(place))
        if now.own != mark or (now.digest or _digest(place)) != known.digest:
            return True
        self.agreed[path] = known._replace(digest=now.digest)
        return False
