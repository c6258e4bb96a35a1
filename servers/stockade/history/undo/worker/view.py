"""The disk as it would be after an undo: what is planned, laid over what is there."""

import filecmp
import os
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from stockade.history.worker import disk
from stockade.history.worker.entries import State, is_folder
from stockade.history.worker.landing import MAX_MERGED
from stockade_policy.paths import join

Content = bytes | str | None  # the bytes, or the path of a file that has them, or None if they are no longer kept


class Version(Struct, frozen=True):
    state: State
    content: Callable[[], Content]
    by_model: bool = False  # so it must not come to lie at a guarded path

    def small_content(self) -> bytes | None:
        if self.state.kind != "file" or self.state.size > MAX_MERGED:
            return None
        content = self.content()
        return disk.read(content, self.state.size) if isinstance(content, str) else content


def same_content(one: Version | None, other: Version | None) -> bool:
    """Whatever their modes."""
    if not one or not other:
        return one is other
    if (one.state.kind, one.state.size, one.state.target) != (other.state.kind, other.state.size, other.state.target):
        return False
    if one.state.kind != "file":
        return True
    if one.state.mtime == other.state.mtime and one.state.inode == other.state.inode:
        return True
    first = one.content()
    second = other.content()
    if first is None or second is None:
        return one.state.mtime == other.state.mtime
    if isinstance(first, str) and isinstance(second, str):
        return filecmp.cmp(first, second, shallow=False)
    return _bytes(first) == _bytes(second)


def _bytes(content: bytes | str) -> bytes:
    return Path(content).read_bytes() if isinstance(content, str) else content


def on_disk(path: str) -> Version | None:
    state = disk.state_of(path)
    return Version(state, lambda: path) if state else None


class View:
    def __init__(self) -> None:
        self.planned: dict[str, Version | None] = {}
        self._names: dict[str, set[str]] = {}  # of what is planned in each folder

    def get(self, path: str) -> Version | None:
        """A folder is only ever planned away after all that is in it, so the path alone tells."""
        return self.planned[path] if path in self.planned else on_disk(path)

    def set(self, path: str, version: Version | None) -> None:
        self.planned[path] = version
        folder, name = os.path.split(path)
        self._names.setdefault(folder, set()).add(name)

    def children(self, folder: str) -> list[str]:
        names = list(self._names.get(folder, ()))
        if is_folder(disk.state_of(folder)):
            names += disk.names_in(folder)
        paths = (join(folder, name) for name in dict.fromkeys(names))
        return [path for path in paths if self.planned.get(path, True) is not None]
