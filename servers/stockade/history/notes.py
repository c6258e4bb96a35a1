"""The history's notes of calls that it cannot undo: pushes, and programs that write in place."""

import os
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Approval, Denied, Failure
from stockade.history.descriptions import histories_folder
from stockade.history.identity import identity_of
from stockade.history.sequence import next_number
from stockade.history.steps import SEQUENCE
from stockade_policy.decision import deny
from stockade_policy.paths import join
from stockade_policy.policy import Policy

MAX_NOTES = 20_000

_WITHDRAW_WINDOW = 1000  # `withdraw` searches only this many of the newest notes, since ids have no index

_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA user_version = 1;
CREATE TABLE IF NOT EXISTS notes (number INTEGER PRIMARY KEY, id TEXT, until REAL, note BLOB);
CREATE INDEX IF NOT EXISTS by_age ON notes (until);
"""


class Note(Struct, frozen=True):
    id: str
    time: float
    tool: str
    label: str
    why: str  # why the call cannot be undone
    user: str | None
    roots: list[str]
    policy: str | None
    number: int = 0  # orders the note among the changes
    identities: list[str] = []  # of the write grants


def _database_path(policy: Policy) -> str:
    return join(histories_folder(policy), "notes.sqlite")


def note_of(policy: Policy, approval: Approval, why: str) -> Note:
    os.makedirs(histories_folder(policy), 0o700, exist_ok=True)
    return Note(
        id=approval.change,
        time=time.time(),
        tool=approval.tool,
        label=approval.label,
        why=why,
        user=policy.user,
        roots=policy.files.roots,
        policy=policy.source,
        number=next_number(join(histories_folder(policy), SEQUENCE)),
        identities=list(map(identity_of, policy.files.write_roots)),
    )


class Notes:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._database: sqlite3.Connection | None = None

    def _run(self, sql: str, *values: object) -> sqlite3.Cursor:
        if not self._database:
            database = sqlite3.connect(_database_path(self._policy), isolation_level=None)
            database.executescript(_SCHEMA)
            self._database = database
        return self._database.execute(sql, values)

    def add(self, approval: Approval, why: str) -> None:
        """Note a call before it runs. Deny the call if the note cannot be written."""
        policy = self._policy
        if not policy.history:
            return
        now = time.time()
        try:
            note = note_of(policy, approval, why)
            added = self._run(
                "INSERT INTO notes VALUES (NULL, ?, ?, ?)", note.id, now + policy.history.keep, pack(note)
            )
            self._run("DELETE FROM notes WHERE until < ? OR number <= ?", now, (added.lastrowid or 0) - MAX_NOTES)
        except (sqlite3.Error, OSError) as error:
            self.close()
            if getattr(error, "sqlite_errorcode", 0) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                for ending in ("-shm", "-wal", ""):  # so that the next call starts a new database
                    Path(_database_path(policy) + ending).unlink(missing_ok=True)
            reason = f"{_database_path(policy)} cannot be written: {error}"
            raise Denied(deny("history", reason, "Call again. If that fails too, the user must mend it.")) from None

    def withdraw(self, approval: Approval) -> None:
        """Remove the note of a call that was refused, or that must first be confirmed."""
        if self._database:
            self._run(
                "DELETE FROM notes WHERE id = ? AND number > (SELECT max(number) FROM notes) - ?",
                approval.change,
                _WITHDRAW_WINDOW,
            )

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None


def read(policy: Policy) -> list[Note]:
    if not os.path.exists(_database_path(policy)):
        return []
    try:
        with closing(sqlite3.connect(_database_path(policy))) as database:
            rows = database.execute("SELECT note FROM notes WHERE until > ?", (time.time(),))
            return [unpack(note, Note) for (note,) in rows]
    except (sqlite3.Error, ValueError) as error:
        problem = f"The list of calls that cannot be undone is unreadable: {error}."
        raise Failure(f"{problem} Remove {_database_path(policy)}, and a new one is started.") from None
