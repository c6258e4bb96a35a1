"""The history's SQLite database: its format, and what happens when it is removed or damaged."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

from stockade.calls.tool import Failure
from stockade.history.steps import CONTENTS, DAMAGED, DATABASE, INCOMING, KEPT_IN_FORMAT_1
from stockade.history.worker import disk
from stockade_policy.paths import join

FORMAT = 2
SCHEMA = (
    """CREATE TABLE changes (
        number INTEGER PRIMARY KEY, id TEXT, time REAL, until REAL, tool TEXT, label TEXT, undoes TEXT,
        weight INT, items INT, roots BLOB, summary BLOB, git BLOB
    )""",
    # `made_inode` and `source` are the inode and the maker of the new version. `maker` is that of the old one.
    # `returned` is set once an undo has put the old version back.
    """CREATE TABLE entries (
        change INT, position INT, path BLOB, before BLOB, after BLOB, moved_to BLOB, appended INT,
        old BLOB, new BLOB, maker INT, made_inode INT, source INT, returned INT, PRIMARY KEY (change, position)
    ) WITHOUT ROWID""",
    "CREATE INDEX by_old ON entries (old) WHERE old IS NOT NULL",
    "CREATE INDEX by_new ON entries (new, made_inode) WHERE new IS NOT NULL",
    "CREATE TABLE packs (key BLOB, change INT, PRIMARY KEY (key, change)) WITHOUT ROWID",
    "CREATE INDEX by_change ON packs (change)",
    # A content with no `data` is a file in the folder `contents`.
    "CREATE TABLE contents (key BLOB UNIQUE, weight INT, data BLOB)",
    "CREATE TABLE holders (path BLOB PRIMARY KEY, roots BLOB, waiting BLOB)",
    # `gap` is the time of the newest change that is no longer there.
    "CREATE TABLE totals (bytes INT, dropped INT, gap REAL, next_expiry REAL)",
    "INSERT INTO totals VALUES (0, 0, 0, 0)",
    f"PRAGMA user_version = {FORMAT}",
)

SPARE_FILE = "spare"  # a file that is removed when the disk is full, so that `stockade forget` can still work
SPARE_BYTES = 256 * 1024

_AMPLE_BYTES = 64 * SPARE_BYTES
_BEGUN = "begun"  # an empty file whose presence shows that there has been a database
_FOUND_DAMAGED = "found-damaged"  # an empty file that tells the next change of damage, which it may not run into itself
_WAL = f"{DATABASE}-wal"
_DEFAULT_ADVICE = "The next change sets it aside and starts a new one. `stockade forget` removes it."
_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Damaged(Failure):
    def __init__(self, folder: str, cause: object, fix: str = _DEFAULT_ADVICE) -> None:
        super().__init__(f"The history in {folder} is damaged: {cause}. {fix}")


class _FileStatus(NamedTuple):
    """What the database's files look like from outside, to notice when they are replaced or changed."""

    inodes: tuple[int, ...] = ()  # of the database and its log
    size: int = 0
    mtime: int = 0


class Database:
    def __init__(self, folder: str, migrate: Callable[[], None]) -> None:
        self._folder = folder
        self._migrate = migrate
        self._path = join(folder, DATABASE)
        self._connection: sqlite3.Connection | None = None
        self._last_status = _FileStatus()

    def _file_status(self) -> _FileStatus:
        with suppress(FileNotFoundError):
            own, log = os.lstat(self._path), os.lstat(join(self._folder, _WAL))
            return _FileStatus((own.st_ino, log.st_ino), own.st_size, own.st_mtime_ns)
        return _FileStatus()

    def check_for_outside_changes(self) -> None:
        """Close the connection if the database's files were removed, replaced or truncated. Call this before each use.

        Otherwise the connection would go on writing to the old files.
        """
        earlier, self._last_status = self._last_status, self._file_status()
        if self._last_status.inodes != earlier.inodes or self._last_status.size < earlier.size:
            self.close()
        elif self._connection and self._last_status != earlier:
            self._connection.execute("PRAGMA shrink_memory")  # drops the cache, so that pages are read again

    @property
    def was_found_damaged(self) -> bool:
        return os.access(join(self._folder, _FOUND_DAMAGED), os.F_OK)

    @property
    def is_known_writable(self) -> bool:
        """Whether a write through this connection has worked, and the disk has ample room for another."""
        return bool(self._connection and self._connection.total_changes) and self._free_bytes() > _AMPLE_BYTES

    def _free_bytes(self) -> int:
        room = os.statvfs(self._folder)
        return room.f_bavail * room.f_frsize

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if not os.path.isfile(self._path) or not os.path.getsize(self._path):
            self.set_aside()
        self._connection = connection = sqlite3.connect(self._path, isolation_level=None)
        try:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise Failure(
                    f"The history in {self._folder} is from a newer Stockade. Upgrade, or remove that folder."
                )
            if not version:
                connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")
            # With `synchronous = FULL`, a change's record is on the disk before anything is displaced for it.
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8000000; PRAGMA cache_size = -16000"
            )
            if not version:
                self._create()
            elif version < FORMAT:
                self._migrate()
        except BaseException:
            self.close()
            raise
        with suppress(OSError):
            self._reserve_spare_space()
        self._last_status = self._file_status()
        return connection

    def _create(self) -> None:
        with self.transaction():
            for statement in SCHEMA:
                self.run(statement)
            if os.path.exists(join(self._folder, _BEGUN)):
                self.run("UPDATE totals SET gap = ?", time.time())

    def _reserve_spare_space(self) -> None:
        os.close(os.open(join(self._folder, _BEGUN), os.O_CREAT, 0o600))
        if self._free_bytes() > 4 * SPARE_BYTES:
            with disk.Opened(join(self._folder, SPARE_FILE), os.O_WRONLY | os.O_CREAT, 0o600) as fd:
                os.posix_fallocate(fd, 0, SPARE_BYTES)

    def set_aside(self) -> None:
        """Move what is left of the history to a folder of its own, in which the person can still look for a file."""
        self.close()
        disk.remove(f"{self._path}-shm")
        disk.remove(join(self._folder, _FOUND_DAMAGED))
        place = join(self._folder, f"{DAMAGED}/{time.time_ns()}")
        for name in (_WAL, DATABASE, CONTENTS, INCOMING, KEPT_IN_FORMAT_1):
            if os.path.lexists(path := join(self._folder, name)):
                os.makedirs(place, 0o700, exist_ok=True)
                os.rename(path, join(place, name))

    def start_afresh(self) -> None:
        """Replace the database with an empty one, and remove all contents.

        Unlike deleting rows, this needs no free space.
        """
        [(gap,)] = self.run("SELECT max(gap, (SELECT coalesce(max(time), 0) FROM changes)) FROM totals")
        self.close()
        for name in (f"{DATABASE}-shm", _WAL, DATABASE, CONTENTS):
            disk.remove(join(self._folder, name))
        with suppress(Failure):
            self.run("UPDATE totals SET gap = ?", gap)

    def transaction(self) -> AbstractContextManager[None]:
        return self._transaction("BEGIN IMMEDIATE")

    def reading(self) -> AbstractContextManager[None]:
        """Let many queries share one lock."""
        return self._transaction("BEGIN")

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[None]:
        self.run(begin)
        try:
            yield
            self.run("COMMIT")
        finally:
            if self._connection and self._connection.in_transaction:
                self._connection.rollback()

    def _connected(self) -> sqlite3.Connection:
        return self._connection or self._connect()

    def run(self, sql: str, *values: object) -> list[Any]:
        try:
            return self._connected().execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def run_for_each(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            self._connected().executemany(sql, rows)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def shrink(self) -> None:
        """Give the space of deleted rows back to the file system."""
        with suppress(sqlite3.Error):
            self._connected().executescript(
                "PRAGMA incremental_vacuum; PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE);"
                "PRAGMA busy_timeout = 5000"
            )

    def _failure(self, error: sqlite3.Error) -> Failure:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # the primary code, without its extension
        if code in _DAMAGE_CODES or str(error).startswith(
            ("no such table", "no such column", "unsupported file format")
        ):
            with suppress(OSError):
                os.close(os.open(join(self._folder, _FOUND_DAMAGED), os.O_CREAT, 0o600))
            return Damaged(self._folder, error)
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            fix = "The user must own the files there, and be allowed to write them."
        else:
            fix = "If that disk is full, the user can free space on it, as `stockade forget` does."
        return Failure(f"The history in {self._folder} cannot be used: {error}. {fix}")
