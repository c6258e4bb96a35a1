"""Idempotency keys: a change runs at most once for each, even across a crash."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec import msgpack

from stockade.calls.tool import Denied, Failure, Reply
from stockade.monitor.asking.wording import digest
from stockade.monitor.audit.log import Record
from stockade.monitor.state.key_stores import key_store
from stockade_policy.loading.load import local_user
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError

KEPT_SECONDS = 7 * 24 * 3600
MAX_KEY_CHARS = 200

_OUTCOME_UNKNOWN = (
    "The outcome is unknown: a call with this idempotency key was cut off, or runs elsewhere. It was not run again. "
    "Check whether the change was made."
)


class IdempotencyKeys:
    def __init__(self, policy: Policy) -> None:
        self._user = policy.user or local_user()
        self._store = key_store(policy)
        self._key_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._begun: set[str] = set()

    async def once(self, key: object, record: Record, work: Callable[[], Awaitable[Reply]]) -> Reply:
        """Run `work`, unless the key has been used. In that case, return the stored reply."""
        if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_CHARS:
            raise Failure(f"An idempotency key is a string of 1 to {MAX_KEY_CHARS} characters. Nothing was done.")
        async with self._key_locks.setdefault(key, asyncio.Lock()):
            await self._store.run(self._store.sql.expire, time.time() - KEPT_SECONDS)
            found = await self._store.run(self._store.sql.find, self._user, key)
            for call, stored in found.rows:
                if call != digest((record.tool, record.arguments)):
                    raise Failure("This idempotency key was used with other arguments. Nothing was done.")
                record.repeated = True
                return msgpack.decode(stored, type=Reply) if stored else Reply(_OUTCOME_UNKNOWN, failed=True)
            record.key = key
            try:
                reply = await work()
                await self._store_reply(key, reply)
                return reply
            except Failure as failure:
                await self._store_reply(key, Reply(str(failure), failed=True))
                raise
            except (Denied, SandboxError):
                await self.release(record)
                raise
            finally:
                self._begun.discard(key)

    async def begin(self, record: Record) -> None:
        """Store the call's key, if it has one. This must be on the disk before anything changes."""
        if record.key:
            row = self._user, record.key, digest((record.tool, record.arguments)), time.time()
            added = await self._store.run(self._store.sql.add, *row)
            if not added.changed:
                raise Failure(_OUTCOME_UNKNOWN)
            self._begun.add(record.key)

    async def release(self, record: Record) -> None:
        """Free the key of a call that has changed nothing, so that the call can be made again."""
        if record.key in self._begun:
            self._begun.remove(record.key)
            await self._store.run(self._store.sql.remove, self._user, record.key)

    async def _store_reply(self, key: str, reply: Reply) -> None:
        with suppress(Denied):  # too late to refuse; a repeat will hear that the outcome is unknown
            if key in self._begun:
                await self._store.run(self._store.sql.set_reply, msgpack.encode(reply), self._user, key)

    def close(self) -> None:
        self._store.close()
