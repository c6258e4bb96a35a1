"""Detecting files that another process is writing.

If such a file were replaced, the process would go on writing to the old one.
"""

import errno
import fcntl
import os
import signal
import stat
import struct
from contextlib import suppress
from typing import Literal

from stockade.calls.text import one_line
from stockade.guards.git_directories import exists
from stockade.history.worker import disk
from stockade.worker.syscalls import file_system_type

COMPANIONS = ("-wal", "-shm", "-journal")  # SQLite keeps a part of a database in these

DATABASE_HEADER_BYTES = 20  # enough for `kind_of_database`

DatabaseKind = Literal["", "journal", "log"]

# Network file systems also refuse a lease whenever their server has not delegated the file, which many never do.
_NETWORK_FILE_SYSTEMS = {0x6969: "NFS", 0xFF534D42: "CIFS", 0xFE534D42: "SMB2"}
_FLOCK = struct.Struct("hhqqi4x")


class InUse(OSError):
    def __init__(self, path: str) -> None:
        reason = f"another process has {one_line(path)}, or a part of it, open for writing"
        super().__init__(errno.EBUSY, f"Nothing was done, since {reason}")


def with_companions(path: str) -> list[str]:
    """Return the SQLite database that the path would be, or would belong to, followed by its companions."""
    database = path.rpartition("-")[0] if path.endswith(COMPANIONS) else path
    return [database] + [database + ending for ending in COMPANIONS]


def present_with_companions(folder: int, name: str) -> list[str]:
    return [each for each in with_companions(name) if exists(each, folder)]


def has_writer_in(folder: int, name: str) -> bool:
    with suppress(OSError):
        return stat.S_ISREG(os.lstat(name, dir_fd=folder).st_mode) and _file_has_writer(folder, name)
    return False


def has_writer_below(path: str) -> bool:
    """Return whether any file in the folder, at any depth, is open for writing."""
    waiting = [path]
    while waiting:
        folder = waiting.pop()
        with disk.Opened(folder, disk.LIST) as fd, os.scandir(fd) as listing:
            for entry in listing:
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(f"{folder}/{entry.name}")
                elif entry.is_file(follow_symlinks=False) and _file_has_writer(fd, entry.name):
                    return True
    return False


def _file_has_writer(folder: int, name: str) -> bool:
    try:
        fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=folder)
        try:
            return _has_writer(fd)
        finally:
            os.close(fd)
    except OSError:
        return False


def is_open_for_writing(path: str) -> bool:
    with suppress(OSError), disk.parent_of(path) as folder:
        return has_writer_in(folder, disk.name_of(path))
    return False


def _has_writer(fd: int) -> bool:
    """Ask for a read lease, which the kernel refuses while the file is open for writing.

    The lease ends with the descriptor.
    """
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # in place of SIGIO, which would kill us if a writer came now
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        if isinstance(error, BlockingIOError) and file_system_type(f"/proc/self/fd/{fd}") not in _NETWORK_FILE_SYSTEMS:
            return True
        # Another user's file, or a file system without leases: only a lock shows a database in use.
        asked = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
        lock_type, *_ = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, asked))
        return bool(lock_type != fcntl.F_UNLCK)
    return False


def is_in_use_in(folder: int, name: str) -> bool:
    """Return whether the file, or another file of its database, is open for writing."""
    return any(has_writer_in(folder, each) for each in present_with_companions(folder, name))


def is_in_use(path: str) -> bool:
    with suppress(OSError), disk.parent_of(path) as folder:
        return is_in_use_in(folder, disk.name_of(path))
    return False


def kind_of_database(header: bytes) -> DatabaseKind:
    """Tell from a file's header whether it is an SQLite database with a rollback journal or a write-ahead log."""
    if not header.startswith(b"SQLite format 3\0"):
        return ""
    return "log" if header[18:20] == b"\2\2" else "journal"


def database_kind(path: str) -> DatabaseKind:
    with suppress(OSError), disk.Opened(path, disk.READ) as fd:
        return kind_of_database(os.read(fd, DATABASE_HEADER_BYTES))
    return ""


def require_no_open_database(path: str) -> None:
    """Raise `InUse` if the path belongs to a database that is in use.

    Other files, such as logs, can be moved or appended to while they are open.
    """
    database, *companions = with_companions(path)
    is_database = database_kind(database) or any(map(os.path.lexists, companions))
    if is_database and is_in_use(database):
        raise InUse(database)
