"""The contents that the history keeps, once for each key: small ones in the database, and others as files.

A key is the hash of the content. An entry that no copy could replace is kept as its original inode, under a key of its
own. Files get here in two moves: their holder is renamed to `incoming`, and they are taken from there one by one.
"""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct, msgpack

from stockade.calls.requests import Rename
from stockade.guards.git_directories import exists
from stockade.history.steps import CONTENTS, INCOMING
from stockade.history.worker import digests, disk, progress
from stockade.history.worker.database import Database
from stockade.history.worker.entries import State
from stockade.worker.loop import ask_monitor
from stockade_policy.paths import join

ROW_BYTES = 100  # what a content costs besides its own bytes, roughly

_IS_USED = """(
    EXISTS (SELECT * FROM entries WHERE old = ?1) OR EXISTS (SELECT * FROM entries WHERE new = ?1)
    OR EXISTS (SELECT * FROM packs WHERE key = ?1)
)"""


class NewContent(NamedTuple):
    """A content that is to be added to the history."""

    key: bytes
    weight: int
    data: bytes | None  # None if the content is kept as a file


class AwaitedFile(Struct, frozen=True, array_like=True):
    """A file that belongs in the history if it is found in a holder once a landing is over."""

    key: bytes
    place: bytes  # the file's path, relative to the holder
    inode: int


class Contents:
    def __init__(self, folder: str, database: Database) -> None:
        self.folder = join(folder, CONTENTS)
        self._incoming = join(folder, INCOMING)
        self._database = database

    def path_of(self, key: bytes) -> str:
        return f"{self.folder}/{key.hex()}"

    def holds(self, key: bytes) -> bool:
        rows = self._database.run("SELECT data IS NOT NULL FROM contents WHERE key = ?", key)
        return bool(rows) and bool(rows[0][0] or exists(self.path_of(key)))

    def get(self, key: bytes) -> bytes | str | None:
        """Return the content's bytes, or the path of its file, or None if it is no longer kept."""
        for (data,) in self._database.run("SELECT data FROM contents WHERE key = ?", key):
            if data is not None:
                return bytes(data)
            if os.path.lexists(self.path_of(key)):
                return self.path_of(key)
        return None

    def add(self, contents: Iterable[NewContent]) -> int:
        """Add contents, within the caller's transaction.

        Return the bytes added, which the caller must add to the total.
        """
        added = 0
        for key, weight, data in contents:
            if self._database.run("INSERT OR IGNORE INTO contents VALUES (?, ?, ?) RETURNING 1", key, weight, data):
                added += weight
            elif data is not None:  # the key is known, but its file may have been lost
                self._database.run("UPDATE contents SET data = ? WHERE key = ? AND data IS NULL", data, key)
        return added

    def copy_in(self, key: bytes, source: str) -> None:
        """Copy a file into the history. The copy is complete and synced before it gets its final name."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        draft = join(self.folder, "draft")
        disk.remove(draft)
        try:
            disk.make(draft, State("file", 0o600, attributes=()), source)
            disk.sync(draft)
            os.rename(draft, self.path_of(key))
        finally:
            disk.remove(draft)
        disk.sync(self.folder)

    def drop(self, keys: Iterable[bytes]) -> None:
        """Remove contents, within the caller's transaction.

        The files go first, which makes room for the transaction on a full disk.
        """
        freed = 0
        for key in keys:
            if exists(self.path_of(key)):
                with suppress(OSError):
                    disk.remove(self.path_of(key))
            for (weight,) in self._database.run("DELETE FROM contents WHERE key = ? RETURNING weight", key):
                freed += weight
        self._database.run("UPDATE totals SET bytes = bytes - ?", freed)

    def drop_unused(self, keys: Iterable[bytes]) -> None:
        self.drop([key for key in keys if not self._database.run(f"SELECT {_IS_USED}", key)[0][0]])

    def remove_strays(self) -> None:
        """Remove files that were copied for a change that was then not recorded."""
        known = {key.hex() for (key,) in self._database.run("SELECT key FROM contents WHERE data IS NULL")}
        if not os.path.isdir(self.folder):
            return
        for name in os.listdir(self.folder):
            if name not in known:
                disk.remove(join(self.folder, name))

    def incoming_path(self, holder: str) -> str:
        """Return where a holder lies on its way into or out of the history."""
        os.makedirs(self._incoming, 0o700, exist_ok=True)
        return join(self._incoming, disk.name_of(holder))

    def expect(self, holder: str, roots: bytes, waiting: list[AwaitedFile]) -> None:
        """Record that the holder will have files for the history. From now on, only `take_in` may remove the holder.

        The caller must be in a transaction.
        """
        path = os.fsencode(holder)
        for (earlier,) in self._database.run("SELECT waiting FROM holders WHERE path = ?", path):
            waiting = [*msgpack.decode(earlier, type=list[AwaitedFile]), *waiting]
        self._database.run("INSERT OR REPLACE INTO holders VALUES (?, ?, ?)", path, roots, msgpack.encode(waiting))

    def expected(self) -> set[str]:
        return {os.fsdecode(path) for (path,) in self._database.run("SELECT path FROM holders")}

    def copy_from_holders(self, renamer_for: Callable[[bytes], Callable[[str], str]]) -> None:
        """Copy the awaited files out of holders that are themselves copies, and leave the holders as they are.

        A copy has new inodes, so only a hash can identify a file in it.
        """
        for path, roots, packed in self._database.run("SELECT path, roots, waiting FROM holders"):
            holder = renamer_for(roots)(os.fsdecode(path))
            waiting = msgpack.decode(packed, type=list[AwaitedFile])
            for each in waiting:
                place = join(holder, os.fsdecode(each.place))
                if digests.of_file(place) == each.key:
                    self.copy_in(each.key, place)
            self._stop_expecting(path, waiting)

    def _stop_expecting(self, holder: bytes, waiting: list[AwaitedFile]) -> None:
        with self._database.transaction():
            self.drop([each.key for each in waiting if not self.holds(each.key)])
            self._database.run("DELETE FROM holders WHERE path = ?", holder)

    def take_in(self, renamer_for: Callable[[bytes], Callable[[str], str]]) -> dict[str, str]:
        """Empty and remove each expected holder. Return the holders that must stay for now, each with the reason."""
        staying = {}
        for path, roots, packed in self._database.run("SELECT path, roots, waiting FROM holders"):
            holder = renamer_for(roots)(os.fsdecode(path))
            waiting = msgpack.decode(packed, type=list[AwaitedFile])
            try:
                self._empty_holder(holder, waiting)
            except OSError as error:
                staying[holder] = error.strerror or str(error)
                continue
            self._stop_expecting(path, waiting)
        return staying

    def _empty_holder(self, holder: str, waiting: list[AwaitedFile]) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        incoming_path = self.incoming_path(holder)
        waiting = sorted(waiting, key=lambda each: each.place, reverse=True)  # a folder after what is in it
        if not os.path.lexists(incoming_path) and any(self._takeable(holder, waiting)):
            ask_monitor(Rename(holder, incoming_path))
        for top in (incoming_path, holder):
            if disk.state_of(top):
                for folder, source, key in self._takeable(top, progress.counted(waiting, "Saving what is replaced")):
                    self._move_in(folder, source, key)
                with suppress(OSError):  # `stockade doctor` reports what cannot be removed
                    disk.remove(top)

    def _takeable(self, top: str, waiting: Iterable[AwaitedFile]) -> Iterator[tuple[int, str, bytes]]:
        """Yield the open folder, path and key of each awaited file that is below `top` and that the history lacks."""
        with disk.Parents() as parents:
            for each in waiting:
                source = join(top, os.fsdecode(each.place))
                try:
                    folder = parents.of(source)
                    inode = os.lstat(disk.name_of(source), dir_fd=folder).st_ino
                except OSError as error:
                    if error.errno in disk.NOT_THERE:
                        continue
                    raise
                if inode == each.inode and not exists(self.path_of(each.key)):
                    yield folder, source, each.key

    def _move_in(self, parent: int, source: str, key: bytes) -> None:
        if stat.S_ISDIR(os.lstat(disk.name_of(source), dir_fd=parent).st_mode):
            with suppress(OSError):  # if the folder is not kept, an undo makes a new one and reports what it lacks
                with disk.Opened(source, os.O_PATH) as folder, disk.with_owner_access(folder):
                    for name in disk.names_in(source):
                        disk.remove(join(source, name))
                disk.rename(source, self.path_of(key))
            return
        try:
            try:
                os.rename(disk.name_of(source), self.path_of(key), src_dir_fd=parent)
            except PermissionError:  # its folder is closed
                disk.rename(source, self.path_of(key))
        except OSError:
            self.copy_in(key, source)
