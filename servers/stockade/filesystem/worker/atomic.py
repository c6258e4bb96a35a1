"""A file is wholly old or wholly new, whatever happens during a write."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from stockade.filesystem.worker.workspace import Place


def temporary_name() -> str:
    return f".stockade-{os.urandom(8).hex()}.tmp"


def keep_access(fd: int, old: os.stat_result) -> None:
    """Give a new file the owner and mode of the one that it replaces or copies, as far as we may."""
    with suppress(OSError):
        os.fchown(fd, old.st_uid, old.st_gid)
    mode = old.st_mode & 0o777
    if os.fstat(fd).st_gid != old.st_gid:  # the new group gets no more than everyone has
        mode &= 0o707 | (mode & 0o007) << 3
    os.fchmod(fd, mode)


@contextmanager
def replacing(place: Place) -> Iterator[BinaryIO]:
    """Write a new file and rename it into place. Other hard links keep the old content."""
    name, named = temporary_name(), False
    mode = 0o600 if place.status else 0o666
    try:  # a file with no name yet leaves nothing behind, even after SIGKILL
        fd = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=place.folder)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        fd, named = os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode, dir_fd=place.folder), True
    try:
        with open(fd, "wb") as file:
            yield file
            file.flush()
            if place.status:
                keep_access(fd, place.status)
            os.fsync(fd)
            if not named:
                os.link(f"/proc/self/fd/{fd}", name, dst_dir_fd=place.folder)
        os.rename(name, place.name, src_dir_fd=place.folder, dst_dir_fd=place.folder)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=place.folder)
        raise


def copy_content(source: int, target: int) -> None:
    while os.sendfile(target, source, None, 1 << 24):
        pass
