"""Telling two versions of an entry apart, in a layer or in the grants."""

import hashlib
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from stockade.history.worker import disk, layer
from stockade.history.worker.in_use import COMPANIONS, database_kind, with_companions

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


def digest_of(place: str) -> bytes:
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
    return is_new_mode or digest_of(path) == known.digest
