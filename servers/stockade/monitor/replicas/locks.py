"""Turns among replicas, as advisory locks. They are taken after `Locks` has got the same turn on this machine.

A turn locks its folders exclusively, and each folder above in shared mode. So even shared turns exclude each other
when they are on two replicas.
"""

import asyncio
import hashlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

from stockade.calls.tool import Failure
from stockade.monitor.state.shared import Rows, SharedState
from stockade_policy.paths import upwards

POLL_SECONDS = 0.02

_TRY = """
SELECT key, alone, CASE WHEN alone THEN pg_try_advisory_lock(key) ELSE pg_try_advisory_lock_shared(key) END
FROM unnest(%s::int8[], %s::bool[]) wanted (key, alone)
"""
_RELEASE = """
SELECT CASE WHEN alone THEN pg_advisory_unlock(key) ELSE pg_advisory_unlock_shared(key) END
FROM unnest(%s::int8[], %s::bool[]) held (key, alone)
"""


def _keys(kind: str, folders: Iterable[str]) -> list[int]:
    names = (os.fsencode(f"{kind}:{folder}") for folder in folders)
    return [int.from_bytes(hashlib.blake2b(name, digest_size=7).digest()) for name in names]


def _ancestors(folders: Iterable[str]) -> set[str]:
    return {above for folder in folders for above in list(upwards(folder))[1:]}


class SharedLocks:
    def __init__(self, state: SharedState) -> None:
        self._state = state

    @asynccontextmanager
    async def hold(self, kind: str, folders: tuple[str, ...], patience: float) -> AsyncIterator[None]:
        began = time.monotonic()
        while not (release := await self._try_acquire(_keys(kind, folders), _keys(kind, _ancestors(folders)))):
            if time.monotonic() - began > patience:
                raise Failure(f"Another replica has been at work in {', '.join(folders)} all this time.")
            await asyncio.sleep(POLL_SECONDS)
        try:
            yield
        finally:
            release()

    async def _try_acquire(self, alone: list[int], shared: list[int]) -> Callable[[], None] | None:
        """Take all of the locks or none. Return a function that releases them, or None."""
        modes = [True] * len(alone) + [False] * len(shared)
        trying = asyncio.ensure_future(self._state.run(_TRY, [*alone, *shared], modes))
        try:
            tried = await asyncio.shield(trying)
        except asyncio.CancelledError:
            trying.add_done_callback(self._release_abandoned)
            raise
        if all(got for _, _, got in tried.rows):
            return lambda: self._release(tried)
        self._release(tried)
        return None

    def _release_abandoned(self, trying: asyncio.Future[Rows]) -> None:
        if not trying.cancelled() and not trying.exception():
            self._release(trying.result())

    def _release(self, tried: Rows) -> None:
        held = [(key, alone) for key, alone, got in tried.rows if got]
        self._state.run_later(tried.session, _RELEASE, [key for key, _ in held], [alone for _, alone in held])
