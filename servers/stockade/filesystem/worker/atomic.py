"""A file is wholly old or wholly new, whatever happens during a write."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from stockade.changes.rights import keep_access
from stockade.filesystem.worker.workspace import Place


def temporary_name() -> str:
    return f".stockade-{os.urandom(8).hex()}.tmp"


@contextmanager
def replacing(place: Place) -> Iterator[BinaryIO]:
    """Write a new file and rename it into place. Other hard links keep the old content."""
    name = temporary_name()
    named = False
    mode = 0o600 if place.status else 0o666
    try:  # a file with no name yet leaves nothing behind, even after SIGKILL
        fd = os.open(".", os.O_TMPFILE | os.O_WRONLY, mode, dir_fd=place.folder)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
        fd = os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode, dir_fd=place.folder)
        named = True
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
