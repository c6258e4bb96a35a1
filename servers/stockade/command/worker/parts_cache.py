"""The slow parts of a filtered `.git`, kept for the next command. A program gets read-only links to their files."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

MAX_PARTS = 64


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


class PartsCache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def link(self, name: str, version: bytes, write: Callable[[Path], None], target: Path) -> None:
        """Put a part's files into `target`. `write` fills an empty folder with them, unless this version is kept."""
        self._folder.mkdir(0o700, exist_ok=True)
        slot = self._folder / _digest(os.fsencode(name))
        part = slot / _digest(version)
        lock = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not part.is_dir():
                self._make_room(slot)
                draft = slot / "draft"
                draft.mkdir(parents=True)
                write(draft)
                draft.rename(part)
            os.utime(slot)
            shutil.copytree(part, target, copy_function=_link_if_absent, dirs_exist_ok=True)
        finally:
            os.close(lock)

    def _make_room(self, slot: Path) -> None:
        """Remove the part's earlier version, and the parts that were used longest ago."""
        newest_first = sorted(self._folder.iterdir(), key=os.path.getmtime, reverse=True)
        for rank, other in enumerate(newest_first, 1):
            if other == slot or rank >= MAX_PARTS:
                shutil.rmtree(other)


def _link_if_absent(source: str, target: str) -> None:
    """Link the file unless the target exists. Two parts can have the same pack, whose name is its hash."""
    if not os.path.exists(target):
        os.link(source, target)
