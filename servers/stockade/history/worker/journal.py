"""What a change is about to do, written down first. If it is cut off, the monitor finds the file not empty."""

import os
from typing import Generic, TypeVar

from stockade.calls.frames import pack, unpack

T = TypeVar("T")


class Journal(Generic[T]):
    """One JSON line for each stage. The last whole line counts."""

    def __init__(self, path: str, kind: type[T]) -> None:
        self._fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._kind = kind

    def write(self, stage: T) -> None:
        rest = pack(stage) + b"\n"
        while rest:
            rest = rest[os.write(self._fd, rest) :]

    def read(self) -> T | None:
        whole = os.pread(self._fd, os.fstat(self._fd).st_size, 0).rpartition(b"\n")[0]
        os.ftruncate(self._fd, len(whole) + 1 if whole else 0)
        return unpack(whole.rpartition(b"\n")[2], self._kind) if whole else None

    def clear(self) -> None:
        os.ftruncate(self._fd, 0)

    @property
    def touched(self) -> int:
        return os.fstat(self._fd).st_mtime_ns
