"""Idempotency keys: a change runs at most once for each, even across a crash."""

import asyncio
import os
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec import msgpack

from stockade.calls.tool import Denied, Failure, Reply
from stockade.monitor.asking.wording import digest
from stockade.monitor.audit.log import Record
from stockade.monitor.state.shared import Rows, shared_state
from stockade_policy.decision import deny
from stockade_policy.loading.load import KEYS_FILE, local_user
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError

KEPT_SECONDS = 7 * 24 * 3600
MAX_KEY = 200

_SCHEMA = """
PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA cache_size = -256;
CREATE TABLE IF NOT EXISTS keys (user TEXT, key TEXT, call BLOB, made REAL, reply BLOB, PRIMARY KEY (user, key));
CREATE INDEX IF NOT EXISTS by_age ON keys (made);
"""
_ONE = 'WHERE "user" = ? AND key = ?'
_UNKNOWN = (
    "The outcome is unknown: a call with this idempotency key was cut off, or runs elsewhere. It was not run again. "
    "Check whether the change was made."
)


class IdempotencyKeys:
    def __init__(self, policy: Policy) -> None:
        self._path = os.path.join(os.path.dirname(policy.audit_path), KEYS_FILE)
        self._user = policy.user or local_user()
        self._shared = shared_state(policy)
        self._database: sqlite3.Connection | None = None
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._begun: set[str] = set()

    async def _run(self, sql: str, *values: object) -> Rows:
        if self._shared:
            return await self._shared.run(sql.replace(" keys ", " stockade_keys ").replace("?", "%s"), *values)
        try:
            if not self._database:
                os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
                with suppress(FileExistsError):  # closing a descriptor of an open database would drop its locks
                    os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
                database = sqlite3.connect(self._path, isolation_level=None)
                database.executescript(_SCHEMA)
                self._database = database
            cursor = self._database.execute(sql, values)
            return Rows(cursor.fetchall(), cursor.rowcount)
        except (sqlite3.Error, OSError) as error:
            raise Denied(
                deny("idempotency", f"{self._path} cannot be used: {error}", "The user can mend that.")
            ) from None

    async def once(self, key: object, record: Record, work: Callable[[], Awaitable[Reply]]) -> Reply:
        if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY:
            raise Failure(f"An idempotency key is a string of 1 to {MAX_KEY} characters. Nothing was done.")
        async with self._turns.setdefault(key, asyncio.Lock()):
            await self._run("DELETE FROM keys WHERE made < ?", time.time() - KEPT_SECONDS)
            for call, stored in (await self._run(f"SELECT call, reply FROM keys {_ONE}", self._user, key)).rows:
                if call != digest((record.tool, record.arguments)):
                    raise Failure("This idempotency key was used with other arguments. Nothing was done.")
                record.repeated = True
                return msgpack.decode(stored, type=Reply) if stored else Reply(_UNKNOWN, failed=True)
            record.key = key
            try:
                reply = await work()
                await self._end(key, reply)
                return reply
            except Failure as failure:
                await self._end(key, Reply(str(failure), failed=True))
                raise
            except (Denied, SandboxError):
                await self.release(record)
                raise
            finally:
                self._begun.discard(key)

    async def begin(self, record: Record) -> None:
        """On the disk before anything changes."""
        if record.key:
            row = self._user, record.key, digest((record.tool, record.arguments)), time.time()
            if not (await self._run("INSERT INTO keys VALUES (?, ?, ?, ?, NULL) ON CONFLICT DO NOTHING", *row)).changed:
                raise Failure(_UNKNOWN)
            self._begun.add(record.key)

    async def release(self, record: Record) -> None:
        """For a call that has changed nothing."""
        if record.key in self._begun:
            self._begun.remove(record.key)
            await self._run(f"DELETE FROM keys {_ONE}", self._user, record.key)

    async def _end(self, key: str, reply: Reply) -> None:
        with suppress(Denied):  # too late to refuse; a repeat will hear that the outcome is unknown
            if key in self._begun:
                await self._run(f"UPDATE keys SET reply = ? {_ONE}", msgpack.encode(reply), self._user, key)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None
