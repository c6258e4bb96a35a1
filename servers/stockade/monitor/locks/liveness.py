"""Telling whether the process that uses a file or folder still lives.

That process holds a `flock` on it, which the kernel drops however the process ends. Whoever wants to clean up after
it, or to take its work over, claims the file or folder first.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO


def hold(fd: int) -> None:
    """Keep anyone from claiming the file until `fd` is closed. Others may hold it too. Waits for a claim to end."""
    fcntl.flock(fd, fcntl.LOCK_SH)


@contextmanager
def claim_folder(path: str) -> Iterator[None]:
    """Claim the folder. Raise `BlockingIOError` if it is held or claimed, and `FileNotFoundError` if it has gone."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _claim(fd, path)
        yield
    finally:
        os.close(fd)


@contextmanager
def claim_file(path: str) -> Iterator[BinaryIO]:
    """Claim the file, and yield it open for reading. Raises as `claim_folder` does."""
    with open(path, "rb") as file:
        _claim(file.fileno(), path)
        yield file


def _claim(fd: int, path: str) -> None:
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    # The previous claimant may have removed the path between our opening and our locking.
    if not os.path.samestat(os.fstat(fd), os.stat(path)):
        raise FileNotFoundError(path)
