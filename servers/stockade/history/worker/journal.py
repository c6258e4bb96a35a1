"""A record of what a change is about to do, written first.

If the change is cut off, the monitor finds the file not empty, and held by no worker.
"""

import fcntl
import os
from contextlib import suppress
from typing import Generic, TypeVar

from stockade.calls.frames import pack, unpack
from stockade.history.worker import disk

T = TypeVar("T")


class Journal(Generic[T]):
    """Holds one JSON line for each stage. The last complete line is the current one."""

    def __init__(self, path: str, kind: type[T]) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._kind = kind

    def close(self) -> None:
        os.close(self._fd)

    def hold(self) -> None:
        """Show other processes, until `close`, that the change is not cut off although its call has ended."""
        fcntl.flock(self._fd, fcntl.LOCK_EX)

    def write(self, stage: T, *, durable: bool = False) -> None:
        """Append a stage. The leading newline ends any earlier line that a full disk has cut short."""
        disk.write_all(self._fd, b"\n" + pack(stage) + b"\n")
        if durable:
            os.fsync(self._fd)

    def read(self) -> T | None:
        for line in reversed(os.pread(self._fd, os.fstat(self._fd).st_size, 0).split(b"\n")):
            with suppress(ValueError):
                return unpack(line, self._kind)
        return None

    def clear(self) -> None:
        os.ftruncate(self._fd, 0)
