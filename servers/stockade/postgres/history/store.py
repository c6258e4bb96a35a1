"""The history of writes: one SQLite file for each database and user. No sandbox can reach it."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, msgpack

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Failure
from stockade.history.descriptions import histories_folder
from stockade.history.notes import Note
from stockade.monitor.asking.wording import digest
from stockade.postgres.history.records import Record, Rows, Summary
from stockade_policy.model import History
from stockade_policy.policy import Policy

FORMAT = 1

_SETTINGS = "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA secure_delete = ON"
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS writes (
    number INTEGER PRIMARY KEY, time REAL, until REAL, undoes INTEGER, head BLOB, rows BLOB);
CREATE INDEX IF NOT EXISTS by_age ON writes (until);
CREATE TABLE IF NOT EXISTS gap AS SELECT 0.0 AS time;
PRAGMA user_version = {FORMAT};
COMMIT
"""


class Head(Struct, frozen=True):
    note: Note
    database: str  # as the policy calls it
    address: str  # its hosts, ports and name
    summary: Summary


class Entry(NamedTuple):
    store: "Store"
    head: Head
    undoes: int  # a write's number


def _folder(policy: Policy) -> Path:
    return Path(histories_folder(policy), "writes")


def for_database(policy: Policy, address: str) -> "Store":
    return Store(_folder(policy) / f"{digest((policy.user, address)).hex()[:24]}.sqlite")


def stores(policy: Policy) -> list["Store"]:
    return [Store(path) for path in sorted(_folder(policy).glob("*.sqlite"))]


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._database: sqlite3.Connection | None = None

    def _connect(self) -> sqlite3.Connection:
        for folder in reversed(self.path.parents[:3]):
            os.makedirs(folder, 0o700, exist_ok=True)
        database = sqlite3.connect(self.path, isolation_level=None)
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            database.close()
            raise Failure(f"A later version of Stockade has made {self.path}. Upgrade to use it.")
        database.executescript(_SETTINGS if version else f"{_SETTINGS}; {_SCHEMA}")
        return database

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():  # the person may have removed it
                self.close()
            self._database = self._database or self._connect()
            with self._database:
                yield self._database
        except (sqlite3.Error, OSError, ValueError, msgspec.MsgspecError) as error:
            self.close()
            advice = "If it is damaged, the user can remove it, and a new one is started."
            raise Failure(f"The history of writes, {self.path}, cannot be used: {error}. {advice}") from None

    def _all(self, sql: str, *values: object) -> list[Any]:
        with self._open() as database:
            return database.execute(sql, values).fetchall()

    def size(self) -> int:
        return int(self._all("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0])

    def room(self, settings: History) -> int:
        """Return how many bytes the next write may take."""
        if settings.full == "drop":
            return settings.max_bytes
        if expired := self._all("SELECT number FROM writes WHERE until < ?", time.time()):
            self.remove([number for (number,) in expired], leaves_gap=True)
        return settings.max_bytes - self.size()

    def add(self, head: Head, record: Record, settings: History) -> None:
        """Store the record. It is on the disk when this returns."""
        note = head.note
        values = (
            note.number,
            note.time,
            note.time + settings.keep,
            record.undoes,
            pack(head),
            msgpack.encode(record.rows),
        )
        self._all("INSERT INTO writes VALUES (?, ?, ?, ?, ?, ?)", *values)
        while settings.full == "drop" and not record.undoes:
            ((oldest, until),) = self._all("SELECT min(number), until FROM writes")
            if oldest == note.number or (until >= note.time and self.size() <= settings.max_bytes):
                break
            self.remove([oldest], leaves_gap=True)

    def remove(self, numbers: Collection[int], *, leaves_gap: bool) -> None:
        with self._open() as database:
            database.execute("BEGIN IMMEDIATE")
            for number in numbers:
                if leaves_gap:
                    newest = "max(time, coalesce((SELECT time FROM writes WHERE number = ?), 0))"
                    database.execute(f"UPDATE gap SET time = {newest}", (number,))
                database.execute("DELETE FROM writes WHERE number = ?", (number,))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the lock that keeps two undos from running at once."""
        with open(self.path.with_suffix(".lock"), "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def gap(self) -> float:
        """Return the time of the newest write that has been dropped from the history."""
        return float(self._all("SELECT time FROM gap")[0][0])

    def entries(self) -> list[Entry]:
        """Return the writes and undos, oldest first."""
        with (
            self._open() as database,
            closing(database.execute("SELECT head, undoes FROM writes ORDER BY number")) as rows,
        ):
            return [Entry(self, unpack(head, Head), undoes) for head, undoes in rows]

    def rows(self, number: int) -> Rows:
        with self._open() as database:
            found = database.execute("SELECT rows FROM writes WHERE number = ?", (number,)).fetchone()
            return msgpack.decode(found[0], type=Rows) if found else Rows()

    def size_of(self, number: int) -> int:
        return sum(n for (n,) in self._all("SELECT length(head) + length(rows) FROM writes WHERE number = ?", number))

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None
