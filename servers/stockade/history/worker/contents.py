"""What the history keeps, once for each key: small contents in the database, and others as files.

A key is the hash of the content. An entry that no copy could replace is kept as the very inode, under a key of its own.
Files get here by a rename of their holder to `incoming`, and from there one by one.
"""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct, msgpack

from stockade.calls.requests import Rename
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


class New(NamedTuple):
    key: bytes
    weight: int
    data: bytes | None  # None for one that is kept as a file


class Waiting(Struct, frozen=True, array_like=True):
    """A file that belongs in the history if it is found in a holder once a landing is over."""

    key: bytes
    place: bytes  # below the holder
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
        return bool(rows) and bool(rows[0][0] or os.path.lexists(self.path_of(key)))

    def get(self, key: bytes) -> bytes | str | None:
        """The bytes, or the path of the file, or None if it is no longer kept."""
        for (data,) in self._database.run("SELECT data FROM contents WHERE key = ?", key):
            if data is not None:
                return bytes(data)
            if os.path.lexists(self.path_of(key)):
                return self.path_of(key)
        return None

    def add(self, contents: Iterable[New]) -> int:
        """In a transaction. Gives the weight that this adds, which the caller must put to the total."""
        added = 0
        for key, weight, data in contents:
            if self._database.run("INSERT OR IGNORE INTO contents VALUES (?, ?, ?) RETURNING 1", key, weight, data):
                added += weight
            elif data is not None:  # its file may have been lost
                self._database.run("UPDATE contents SET data = ? WHERE key = ? AND data IS NULL", data, key)
        return added

    def copy_in(self, key: bytes, source: str) -> None:
        """It is whole and on the disk before it has its name."""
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
        """In a transaction. The files go first, which also makes room for the transaction on a full disk."""
        freed = 0
        for key in keys:
            with suppress(OSError):
                disk.remove(self.path_of(key))
            for (weight,) in self._database.run("DELETE FROM contents WHERE key = ? RETURNING weight", key):
                freed += weight
        self._database.run("UPDATE totals SET bytes = bytes - ?", freed)

    def drop_unused(self, keys: Iterable[bytes]) -> None:
        self.drop([key for key in keys if not self._database.run(f"SELECT {_IS_USED}", key)[0][0]])

    def remove_strays(self) -> None:
        """Files that were copied for a change that was then not recorded."""
        known = {key.hex() for (key,) in self._database.run("SELECT key FROM contents WHERE data IS NULL")}
        for name in os.listdir(self.folder) if os.path.isdir(self.folder) else ():
            if name not in known:
                disk.remove(join(self.folder, name))

    def stopover(self, holder: str) -> str:
        """Where a holder lies on its way into or out of the history."""
        os.makedirs(self._incoming, 0o700, exist_ok=True)
        return join(self._incoming, disk.name_of(holder))

    def expect(self, holder: str, roots: bytes, waiting: list[Waiting]) -> None:
        """In a transaction. From now on only `take_in` may remove the holder."""
        path = os.fsencode(holder)
        for (earlier,) in self._database.run("SELECT waiting FROM holders WHERE path = ?", path):
            waiting = [*msgpack.decode(earlier, type=list[Waiting]), *waiting]
        self._database.run("INSERT OR REPLACE INTO holders VALUES (?, ?, ?)", path, roots, msgpack.encode(waiting))

    def expected(self) -> set[str]:
        return {os.fsdecode(path) for (path,) in self._database.run("SELECT path FROM holders")}

    def copy_from_holders(self, current_name: Callable[[bytes], Callable[[str], str]]) -> None:
        """For holders that are copies, in which only a hash can show what a file is. They stay as they are."""
        for path, roots, packed in self._database.run("SELECT path, roots, waiting FROM holders"):
            holder = current_name(roots)(os.fsdecode(path))
            waiting = msgpack.decode(packed, type=list[Waiting])
            for each in waiting:
                if digests.of_file(place := join(holder, os.fsdecode(each.place))) == each.key:
                    self.copy_in(each.key, place)
            self._stop_expecting(path, waiting)

    def _stop_expecting(self, holder: bytes, waiting: list[Waiting]) -> None:
        with self._database.transaction():
            self.drop([each.key for each in waiting if not self.holds(each.key)])
            self._database.run("DELETE FROM holders WHERE path = ?", holder)

    def take_in(self, current_name: Callable[[bytes], Callable[[str], str]]) -> dict[str, str]:
        """Empty and remove each holder that is expected. Gives those that must stay for now, and why."""
        staying = {}
        for path, roots, packed in self._database.run("SELECT path, roots, waiting FROM holders"):
            holder = current_name(roots)(os.fsdecode(path))
            waiting = msgpack.decode(packed, type=list[Waiting])
            try:
                self._empty(holder, waiting)
            except OSError as error:
                staying[holder] = error.strerror or str(error)
                continue
            self._stop_expecting(path, waiting)
        return staying

    def _empty(self, holder: str, waiting: list[Waiting]) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        stopover = self.stopover(holder)
        waiting = sorted(waiting, key=lambda each: each.place, reverse=True)  # a folder after what is in it

        def is_in(top: str, each: Waiting) -> bool:
            found = disk.state_of(join(top, os.fsdecode(each.place)))
            return bool(found and found.inode == each.inode) and not os.path.lexists(self.path_of(each.key))

        if not os.path.lexists(stopover) and any(is_in(holder, each) for each in waiting):
            ask_monitor(Rename(holder, stopover))
        for top in (stopover, holder):
            if disk.state_of(top):
                for each in progress.counted(waiting, "Saving what is replaced"):
                    if is_in(top, each):
                        self._move_in(join(top, os.fsdecode(each.place)), each.key)
                with suppress(OSError):  # `stockade doctor` reports what cannot be removed
                    disk.remove(top)

    def _move_in(self, source: str, key: bytes) -> None:
        state = disk.state_of(source)
        if state and state.kind == "folder":
            with suppress(OSError):  # an undo can make another, and says what that lacks
                with disk.Opened(source, os.O_PATH) as folder, disk.with_rights(folder):
                    for name in disk.names_in(source):
                        disk.remove(join(source, name))
                disk.rename(source, self.path_of(key))
            return
        try:
            disk.rename(source, self.path_of(key))
        except OSError:
            self.copy_in(key, source)
