"""Where idempotency keys are kept: in a SQLite file, or among replicas in their PostgreSQL database."""

import os
import sqlite3
from contextlib import suppress
from typing import NamedTuple, Protocol

from stockade.calls.tool import Denied
from stockade.monitor.state.shared import Rows, SharedState, shared_state
from stockade_policy.decision import deny
from stockade_policy.loading.load import KEYS_FILE
from stockade_policy.policy import Policy

_SQLITE_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -256;
CREATE TABLE IF NOT EXISTS keys (user TEXT, key TEXT, call BLOB, made REAL, reply BLOB, PRIMARY KEY (user, key));
CREATE INDEX IF NOT EXISTS by_age ON keys (made);
"""


class Statements(NamedTuple):
    """The statements that each store has in its own SQL dialect. The comments give their parameters."""

    expire: str  # a time
    find: str  # user, key
    add: str  # user, key, the call's digest, time
    set_reply: str  # reply, user, key
    remove: str  # user, key


class KeyStore(Protocol):
    sql: Statements

    async def run(self, sql: str, *values: object) -> Rows:
        """Raises `Denied` if the store cannot be used."""

    def close(self) -> None: ...


class _SqliteKeys:
    sql = Statements(
        expire="DELETE FROM keys WHERE made < ?",
        find="SELECT call, reply FROM keys WHERE user = ? AND key = ?",
        add="INSERT INTO keys VALUES (?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING",
        set_reply="UPDATE keys SET reply = ? WHERE user = ? AND key = ?",
        remove="DELETE FROM keys WHERE user = ? AND key = ?",
    )

    def __init__(self, path: str) -> None:
        self._path = path
        self._database: sqlite3.Connection | None = None

    async def run(self, sql: str, *values: object) -> Rows:
        try:
            cursor = self._connected().execute(sql, values)
            return Rows(cursor.fetchall(), cursor.rowcount)
        except (sqlite3.Error, OSError) as error:
            reason = f"{self._path} cannot be used: {error}"
            raise Denied(deny("idempotency", reason, "The user can mend that.")) from None

    def _connected(self) -> sqlite3.Connection:
        if not self._database:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            with suppress(FileExistsError):  # closing a descriptor of an open database would drop its locks
                os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
            database = sqlite3.connect(self._path, isolation_level=None)
            database.executescript(_SQLITE_SCHEMA)
            self._database = database
        return self._database

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None


class _PostgresKeys:
    """`replicas/database.py` creates the table."""

    sql = Statements(
        expire="DELETE FROM stockade_keys WHERE made < %s",
        find='SELECT call, reply FROM stockade_keys WHERE "user" = %s AND key = %s',
        add="INSERT INTO stockade_keys VALUES (%s, %s, %s, %s, NULL) ON CONFLICT DO NOTHING",
        set_reply='UPDATE stockade_keys SET reply = %s WHERE "user" = %s AND key = %s',
        remove='DELETE FROM stockade_keys WHERE "user" = %s AND key = %s',
    )

    def __init__(self, state: SharedState) -> None:
        self._state = state

    async def run(self, sql: str, *values: object) -> Rows:
        return await self._state.run(sql, *values)

    def close(self) -> None:
        """The connection stays open, since the whole process shares it."""


def key_store(policy: Policy) -> KeyStore:
    if state := shared_state(policy):
        return _PostgresKeys(state)
    return _SqliteKeys(os.path.join(os.path.dirname(policy.audit_path), KEYS_FILE))
