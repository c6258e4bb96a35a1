"""The history of one set of write grants: an SQLite database, and a folder for what is too large for it."""

import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import msgpack

from stockade.calls.frames import pack
from stockade.calls.tool import Approval, Failure
from stockade.history.steps import DATABASE, KEPT, HistorySetup
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, Item, State, file_size, in_order, summary
from stockade_policy.paths import join

FORMAT = 1
ROW_BYTES = 200  # what an entry costs without its content, roughly
MAX_ITEMS = 200  # in a stored summary

# What it would mean to lose an entry's old content. History that is full gives up the lowest first.
DEPENDENCY = 0  # in a dependency or build folder
REPLACEABLE = 1  # the model made it
PERSONS = 2

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS changes (
    number INTEGER PRIMARY KEY, id TEXT, time REAL, tool TEXT, label TEXT, summary BLOB, items INT, git BLOB,
    undoes TEXT DEFAULT '', lost BLOB, dependency_bytes INT DEFAULT 0, replaceable_bytes INT DEFAULT 0,
    persons_bytes INT DEFAULT 0, row_bytes INT DEFAULT 0
);
CREATE TABLE IF NOT EXISTS entries (
    change INT, path BLOB, before BLOB, after BLOB, worth INT, kept BLOB, moved_to BLOB, appended INT,
    old BLOB, new BLOB
);
CREATE INDEX IF NOT EXISTS by_change ON entries (change);
CREATE INDEX IF NOT EXISTS by_path ON entries (path);
CREATE INDEX IF NOT EXISTS moves ON entries (moved_to) WHERE moved_to IS NOT NULL;
CREATE TABLE IF NOT EXISTS totals (bytes INT, dropped INT);
INSERT INTO totals SELECT 0, 0 WHERE NOT EXISTS (SELECT * FROM totals);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
ALL_BYTES = "dependency_bytes + replaceable_bytes + persons_bytes + row_bytes"

_encode = msgpack.Encoder().encode
_decode_state = msgpack.Decoder(State | None).decode


class Stored(NamedTuple):
    """An entry as the history has it. Its contents are fetched by `row` when they are needed."""

    row: int
    entry: Entry
    worth: int
    has_old: bool
    has_new: bool


class Weights(NamedTuple):
    dependency: int
    replaceable: int
    persons: int
    rows: int


class History:
    def __init__(self, setup: HistorySetup) -> None:
        self.folder = setup.folder
        self.roots = setup.roots
        self.settings = setup.settings
        self.kept = join(setup.folder, KEPT)

    @cached_property
    def _database(self) -> sqlite3.Connection:
        database = sqlite3.connect(join(self.folder, DATABASE), isolation_level=None)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise Failure(f"The history in {self.folder} is from a newer Stockade. Upgrade, or remove that folder.")
        if not version:
            database.executescript(f"PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; {_SCHEMA}")
        database.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA journal_size_limit = 8000000; PRAGMA cache_size = -16000"
        )
        return database

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise self._unusable(error) from None

    def run(self, sql: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._unusable(error) from None

    def _unusable(self, error: sqlite3.Error) -> Failure:
        mend = "The user can free space there, or remove that folder."
        return Failure(f"The history in {self.folder} cannot be used: {error}. {mend}")

    def begin(self, approval: Approval, undoes: str = "") -> int:
        """A change with no entries yet. Its number."""
        sql = "INSERT INTO changes (id, time, tool, label, undoes) VALUES (?, ?, ?, ?, ?) RETURNING number"
        return int(self.run(sql, approval.change, time.time(), approval.tool, approval.label, undoes)[0][0])

    def number_of(self, change: str) -> int | None:
        rows = self.run("SELECT number FROM changes WHERE id = ? ORDER BY number DESC LIMIT 1", change)
        return int(rows[0][0]) if rows else None

    def add(self, number: int, entries: Iterable[tuple[Entry, int]]) -> None:
        """Each entry comes with its worth."""

        def row(entry: Entry, worth: int) -> tuple[object, ...]:
            path = os.fsencode(entry.path)
            kept = os.fsencode(entry.kept) if entry.kept else None
            moved_to = os.fsencode(entry.moved_to) if entry.moved_to else None
            before = _encode(entry.before)
            after = _encode(entry.after)
            return number, path, before, after, worth, kept, moved_to, int(entry.appended), entry.old, entry.new

        sql = "INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        self._database.executemany(sql, (row(entry, worth) for entry, worth in entries))

    def set_after(self, row: int, after: State | None, new: bytes | None) -> None:
        self.run("UPDATE entries SET after = ?, new = ? WHERE rowid = ?", _encode(after), new, row)

    def describe(self, number: int, items: list[Item], weights: Weights, git: bytes = b"") -> None:
        sql = "UPDATE changes SET summary = ?, items = ?, git = ? WHERE number = ?"
        self.run(sql, pack(items[:MAX_ITEMS]), len(items), git, number)
        self.weigh(number, weights)

    def summarise_again(self, number: int) -> None:
        items = summary(in_order(stored.entry for stored in self.stored(number)))
        self.run(
            "UPDATE changes SET summary = ?, items = ? WHERE number = ?", pack(items[:MAX_ITEMS]), len(items), number
        )

    def weigh(self, number: int, weights: Weights) -> None:
        old = f"SELECT {ALL_BYTES} FROM changes WHERE number = ?"
        self.run(f"UPDATE totals SET bytes = bytes + ? - ({old})", sum(weights), number)
        columns = "dependency_bytes = ?, replaceable_bytes = ?, persons_bytes = ?, row_bytes = ?"
        self.run(f"UPDATE changes SET {columns} WHERE number = ?", *weights, number)

    @property
    def total_bytes(self) -> int:
        return int(self.run("SELECT bytes FROM totals")[0][0])

    def stored(self, number: int) -> list[Stored]:
        columns = "rowid, path, before, after, worth, kept, moved_to, appended, length(old), length(new)"
        found = []
        for row, path, before, after, worth, kept, moved_to, appended, old_length, new_length in self.run(
            f"SELECT {columns} FROM entries WHERE change = ? ORDER BY rowid", number
        ):
            entry = Entry(os.fsdecode(path), _decode_state(before), _decode_state(after))
            entry.kept = os.fsdecode(kept or b"")
            entry.moved_to = os.fsdecode(moved_to or b"")
            entry.appended = bool(appended)
            found.append(Stored(row, entry, worth, old_length is not None, new_length is not None))
        return found

    def latest_after(self, path: str) -> tuple[State | None, str]:
        """What the newest change left at a path, unless it only appended, and the tool that made that change."""
        rows = self.run(
            "SELECT after, tool FROM entries JOIN changes ON number = change WHERE path = ? AND NOT appended "
            "ORDER BY entries.rowid DESC LIMIT 1",
            os.fsencode(path),
        )
        return (_decode_state(rows[0][0]), rows[0][1]) if rows else (None, "")

    def knows_only_by_time(self, path: str, state: State) -> bool:
        """Whether some change left that version there, and its content was not recorded."""
        rows = self.run("SELECT after FROM entries WHERE path = ? AND new IS NULL", os.fsencode(path))
        return any(after and after.mtime == state.mtime for after in (_decode_state(row[0]) for row in rows))

    def old_state(self, stored: Stored) -> State | None:
        """What was renamed to `kept` follows writes through its other hard links, as it would have in its place."""
        before = stored.entry.before
        kept = disk.state_of(join(self.kept, stored.entry.kept)) if stored.entry.kept else None
        return kept if kept and before and kept.inode == before.inode else before

    def old_content(self, stored: Stored) -> bytes | str | None:
        """The bytes, or the path of a file that has them, or None if they are no longer kept."""
        if stored.has_old:
            return bytes(self.run("SELECT old FROM entries WHERE rowid = ?", stored.row)[0][0])
        if stored.entry.kept:
            path = join(self.kept, stored.entry.kept)
            state = disk.state_of(path)
            if state and state.kind == "file":
                return path
        return None

    def new_content(self, stored: Stored) -> bytes | None:
        return bytes(self.run("SELECT new FROM entries WHERE rowid = ?", stored.row)[0][0]) if stored.has_new else None

    def packs(self, oldest: int = 0) -> Iterator[bytes | str]:
        """Git's objects that the changes from that number on made unreachable: each pack's bytes, or its path."""
        for (change,) in self.run("SELECT id FROM changes WHERE number >= ? ORDER BY number DESC", oldest):
            yield from map(str, Path(self.kept, change).glob("*.pack"))

    def delete_entry(self, stored: Stored) -> None:
        self.run("DELETE FROM entries WHERE rowid = ?", stored.row)
        if stored.entry.kept:
            disk.remove(join(self.kept, stored.entry.kept))

    def forget(self, number: int) -> None:
        """Its files go first, so that none is left without a row if this is cut off."""
        for (change,) in self.run("SELECT id FROM changes WHERE number = ?", number):
            disk.remove(join(self.kept, change))
            with self.transaction():
                self.weigh(number, Weights(0, 0, 0, 0))
                self.run("DELETE FROM entries WHERE change = ?", number)
                self.run("DELETE FROM changes WHERE number = ?", number)

    def shrink(self) -> None:
        self._database.executescript("PRAGMA incremental_vacuum")


def weights_of(entries: Iterable[tuple[Entry, int]]) -> Weights:
    """For entries whose old content is to be kept."""
    by_worth = [0, 0, 0]
    rows = ROW_BYTES
    for entry, worth in entries:
        rows += ROW_BYTES
        by_worth[REPLACEABLE] += len(entry.new or b"")
        if entry.moved_to:  # without it, the person's file could pass for one of a build folder
            by_worth[PERSONS] += 1
        elif entry.before and not entry.appended:
            by_worth[worth] += 1 + (file_size(entry.before) or 0)
    return Weights(by_worth[DEPENDENCY], by_worth[REPLACEABLE], by_worth[PERSONS], rows)
