"""Fingerprints, which tell two versions of an entry apart, in a layer or in the grants."""

import hashlib
import os
import stat
from contextlib import suppress
from typing import NamedTuple

from stockade.history.worker import disk, layer
from stockade.history.worker.in_use import COMPANIONS, database_kind, with_companions

SETTLED_NS = 20 * 10**6  # two changes closer than this can leave the same time

# Empty for a missing entry, and (mode,) for a folder. Otherwise (mode, inode, size, mtime, ctime), followed by the
# same five numbers for each log of a SQLite database.
Fingerprint = tuple[int, ...]
ABSENT: Fingerprint = ()
_MODE = 0
_INODE_AND_SIZE = slice(1, 3)
_MTIME = 3
_LOGS = slice(5, None)


class SyncedVersion(NamedTuple):
    """The fingerprints that an entry had on both sides when they were last in sync."""

    own: Fingerprint  # in the layer
    host: Fingerprint | None  # None if it is not known
    digest: bytes = b""  # of the layer's file, if that could change without changing its mark


def status_of(path: str) -> os.stat_result | None:
    """Return the entry's status, or None if it is missing, is a whiteout, or has a link or a file for a parent."""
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
    """Return the SQLite database of which `path` is a companion file, or else `path` itself."""
    database = with_companions(path)[0]
    return database if path.endswith(COMPANIONS) and database_kind(database) else path


def logs_of(database: str) -> list[str]:
    """Return the database's journal and write-ahead log, where they hold a part of its content."""
    found = ((path, status_of(path)) for path in (f"{database}-wal", f"{database}-journal"))
    return [path for path, status in found if status and stat.S_ISREG(status.st_mode) and status.st_size]


def fingerprint_of(path: str, status: os.stat_result | None, *, has_logs: bool = True) -> Fingerprint:
    if not status:
        return ABSENT
    if stat.S_ISDIR(status.st_mode):
        return (status.st_mode,)
    fingerprint: Fingerprint = status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if has_logs:
        for log in logs_of(path):
            fingerprint += fingerprint_of(log, status_of(log), has_logs=False)
    return fingerprint


def is_folder(fingerprint: Fingerprint) -> bool:
    return bool(fingerprint) and stat.S_ISDIR(fingerprint[_MODE])


def inode_and_size(fingerprint: Fingerprint) -> tuple[int, int]:
    inode, size = fingerprint[_INODE_AND_SIZE]
    return inode, size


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


def has_synced_content(known: SyncedVersion, path: str, fingerprint: Fingerprint) -> bool:
    """Return whether the host's file still has the synced content, and has only got another mode or time."""
    was = known.host
    if not was or is_folder(was) or was[_INODE_AND_SIZE] != fingerprint[_INODE_AND_SIZE]:
        return False
    is_new_mode = (
        was[_MODE] != fingerprint[_MODE] and was[_MTIME] == fingerprint[_MTIME] and was[_LOGS] == fingerprint[_LOGS]
    )
    return is_new_mode or digest_of(path) == known.digest
