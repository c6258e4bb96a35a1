"""The PostgreSQL database that the replicas of an HTTP server share. One connection serves a whole process."""

import asyncio
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from functools import cache
from typing import Any

import psycopg

from stockade.calls.tool import Denied, Failure
from stockade.monitor.replicas.locks import SharedLocks
from stockade.monitor.state.shared import Rows, SharedState
from stockade.postgres import url as urls
from stockade_policy.decision import deny

FORMAT = 1

# The server drops a vanished replica's connection, and with it its locks, after about 25 s.
_SETTINGS = """
SET statement_timeout = '10s'; SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5;
SET tcp_keepalives_count = 3
"""
_TABLES = f"""
SELECT pg_advisory_xact_lock(hashtext('stockade'), 0);
CREATE TABLE IF NOT EXISTS stockade_format AS SELECT {FORMAT} AS version;
CREATE TABLE IF NOT EXISTS stockade_keys (
    "user" text, key text, call bytea, made float8, reply bytea, PRIMARY KEY ("user", key));
CREATE INDEX IF NOT EXISTS stockade_keys_by_age ON stockade_keys (made);
CREATE TABLE IF NOT EXISTS stockade_asked (name bytea PRIMARY KEY, made float8, asked bytea);
CREATE TABLE IF NOT EXISTS stockade_waiting (
    name text PRIMARY KEY, "user" text, made float8, approved bool, question bytea)
"""
_OPTIONS = {"connect_timeout": 5, "tcp_user_timeout": 15_000, "application_name": "stockade state"}


class SharedDatabase(SharedState):
    def __init__(self, url: str) -> None:
        self._url = url
        self._thread = ThreadPoolExecutor(1)
        self._connection: psycopg.Connection[tuple[Any, ...]] | None = None
        self._session = 0

    async def run(self, sql: str, *values: object) -> Rows:
        return await asyncio.wrap_future(self._thread.submit(self.run_now, sql, *values))

    def run_later(self, session: int, sql: str, *values: object) -> None:
        def run_if_same_session() -> None:
            if session == self._session:
                self.run_now(sql, *values)

        self._thread.submit(run_if_same_session)

    def run_now(self, sql: str, *values: object) -> Rows:
        try:
            cursor = self._connected().execute(sql.encode(), values)
            return Rows(cursor.fetchall() if cursor.description else [], cursor.rowcount, self._session)
        except (psycopg.OperationalError, Failure) as error:
            raise _unusable(str(error)) from None
        except (psycopg.Error, UnicodeError) as error:  # the driver's own message could quote a value
            raise _unusable(
                str(error) if getattr(error, "sqlstate", None) else "the URL or a value is malformed"
            ) from None

    def hold(self, kind: str, folders: tuple[str, ...], patience: float) -> AbstractAsyncContextManager[None]:
        return SharedLocks(self).hold(kind, folders, patience)

    def _connected(self) -> psycopg.Connection[tuple[Any, ...]]:
        if self._connection and not self._connection.closed and not _is_closed_by_server(self._connection.fileno()):
            return self._connection
        if self._connection:
            self._connection.close()
        self._session += 1
        options: dict[str, Any] = _OPTIONS | urls.parse(self._url)
        connection = psycopg.connect(autocommit=True, **options)
        try:
            connection.execute(_SETTINGS)
            connection.execute(_TABLES.encode())
            if connection.execute("TABLE stockade_format").fetchone() != (FORMAT,):
                raise _unusable("a later version of Stockade has made its tables")
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection


def _is_closed_by_server(fd: int) -> bool:
    """Return whether the server has closed an idle connection, as at a restart. Only then is there anything to read."""
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))


def _unusable(why: str) -> Denied:
    reason = f"the replicas' shared database cannot be used: {' '.join(why.split())[:300]}"
    return Denied(deny("http.state", reason, "Try again. If it lasts, the operator must mend that."))


@cache
def at(url: str) -> SharedDatabase:
    return SharedDatabase(url)
