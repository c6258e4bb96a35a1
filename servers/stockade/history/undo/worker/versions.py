"""One version of a path, and where its content can be found."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from stockade.calls.tool import Failure
from stockade.history.worker import digests, disk
from stockade.history.worker.arriving import MAX_MERGE_BYTES, state_with_attributes
from stockade.history.worker.entries import Attributes, State, looks_the_same
from stockade.history.worker.store import History, StoredEntry

Content = bytes | str | None  # the bytes, or the path of a file that has them, or None if they are no longer kept


class Piece(NamedTuple):
    """A range of a file, linked to the ranges that follow it."""

    start: int
    end: int
    next: "Piece | None" = None

    def ranges(self) -> Iterator[tuple[int, int]]:
        piece: Piece | None = self
        while piece:
            yield piece.start, piece.end
            piece = piece.next


class Version(Struct):
    state: State
    content: Callable[[], Content]
    by_model: bool = False  # the agent wrote it, so it must not be restored to a guarded path
    is_mixed: bool = False  # made from the present file, which can hold other text of the model's
    place: str = ""  # where this same entry is on the disk, if it is
    key: bytes = b""  # the content's key in the history
    pieces: Piece | None = None  # set if the version consists of only these parts of `content`
    known_digest: bytes | None = None

    def digest(self, scratch: str) -> bytes:
        """Return the content's hash, or b"" if it is not known."""
        if self.known_digest is None:
            self.known_digest = self.state.digest or self._hash(scratch)
        return self.known_digest

    def _hash(self, scratch: str) -> bytes:
        content = self.content()
        if not self.pieces or content is None:
            return digests.of_bytes(content) if isinstance(content, bytes) else digests.of_file(content or "")
        with disk.Opened(scratch, os.O_TMPFILE | os.O_RDWR, 0o600) as fd:
            self.write_to(fd)
            return digests.of_open_file(fd, self.state.size)

    def attributes(self) -> Attributes | None:
        """Return the extended attributes, or None if they are not known."""
        found = state_with_attributes(self.place) if self.place and self.state.attributes is None else self.state
        return found.attributes if found else None

    def read(self, start: int, end: int) -> bytes | None:
        """Return a range of `content`, ignoring `pieces`, or None if it cannot be read."""
        content = self.content()
        if not isinstance(content, str):
            return None if content is None else content[start:end]
        try:
            with disk.Opened(content, disk.READ) as fd:
                return os.pread(fd, end - start, start)
        except OSError:
            return None

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return (self.pieces or Piece(0, self.state.size)).ranges()

    def small_content(self) -> bytes | None:
        if self.state.kind != "file" or self.state.size > MAX_MERGE_BYTES:
            return None
        parts = [self.read(start, end) for start, end in self._ranges()]
        return None if None in parts else b"".join(filter(None, parts))

    def write_to(self, fd: int) -> None:
        """Write the content to an empty file."""
        content = self.content()
        if content is None:
            raise Failure("An earlier version has gone from the history meanwhile. Try the undo again.")
        if isinstance(content, bytes):
            with open(fd, "wb", closefd=False) as file:
                file.writelines(content[start:end] for start, end in self._ranges())
            return
        with disk.Opened(content, disk.READ) as source:
            if self.pieces:
                for start, end in self.pieces.ranges():
                    disk.copy_range(source, fd, start, end)
            else:
                disk.copy_content(source, fd)


def on_disk(path: str) -> Version | None:
    state = disk.state_of(path)
    return Version(state, lambda: path, place=path) if state else None


def before(history: History, stored: StoredEntry) -> Version | None:
    entry = stored.entry
    if not entry.before:
        return None
    return Version(entry.before, lambda: history.contents.get(entry.old), by_model=bool(entry.maker), key=entry.old)


def after(history: History, stored: StoredEntry) -> Version | None:
    entry = stored.entry
    if not entry.after:
        return None
    return Version(entry.after, lambda: None if entry.appended else history.contents.get(entry.new))


class Sources:
    """Finds a content in the history, or else in a later version, since an earlier undo may have moved it out of the
    history.
    """

    def __init__(self, history: History) -> None:
        self._history = history
        self._seen: dict[bytes, Version] = {}  # by hash
        self.inodes: dict[int, list[bytes]] = {}  # by inode, the keys under which the history has kept it

    def note(self, found: Version | None, digest: bytes) -> None:
        if found and digest and (found.place or found.pieces):
            self._seen[digest] = found

    def before(self, stored: StoredEntry) -> Version | None:
        version = before(self._history, stored)
        if not version or not version.key:
            return version
        if version.key != version.state.digest:
            self.inodes.setdefault(version.state.inode, []).append(version.key)
        seen = self._seen.get(version.state.digest)
        if seen and seen.pieces and not self._history.contents.holds(version.key):
            return replace(version, content=seen.content, pieces=seen.pieces)
        return replace(version, content=partial(self._content, version.key, version.state.digest))

    def place_of(self, version: Version) -> str:
        """Return where the version's original inode is on the disk, or "" if it has not been seen."""
        seen = self._seen.get(version.state.digest)
        return seen.place if seen and seen.state.inode == version.state.inode else ""

    def _content(self, key: bytes, digest: bytes) -> Content:
        for each in dict.fromkeys([key, digest]):
            if (content := self._history.contents.get(each)) is not None:
                return content
        seen = self._seen.get(digest)
        return seen.place if seen and seen.place and looks_the_same(disk.state_of(seen.place), seen.state) else None


class Comparer:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch

    def same(self, one: Version | None, other: Version | None) -> bool:
        """Return whether both are known to have the same content, whatever their modes."""
        return self._compare(one, other) is True

    def is_as_left(self, current: Version | None, left: Version | None) -> bool:
        """Return whether the path is as a change left it.

        Size and mtime decide where there is no hash: for a file that cannot be read, or in a history of format 1.
        """
        verdict = self._compare(current, left)
        if verdict is None and current and left:
            return current.state.mtime == left.state.mtime
        return bool(verdict)

    def _compare(self, one: Version | None, other: Version | None) -> bool | None:
        """Return whether both have the same content, or None if a hash is needed but not known."""
        if not one or not other:
            return one is other
        if (one.state.kind, one.state.size, one.state.target) != (
            other.state.kind,
            other.state.size,
            other.state.target,
        ):
            return False
        if one.state.kind != "file" or one is other:
            return True
        if (
            one.place
            and one.state.ctime
            and (one.state.inode, one.state.ctime) == (other.state.inode, other.state.ctime)
        ):
            return True
        first, second = one.digest(self._scratch), other.digest(self._scratch)
        return first == second if first and second else None
