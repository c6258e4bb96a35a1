"""Turns on folders, which all of a user's Stockade processes respect.

They are byte-range locks on one file outside the grants, so no program can take one, and none outlives its process.
A folder has a span of bytes. A turn locks that span, and one byte in the span of each folder above.
Two turns therefore conflict if their folders are the same, or if one folder contains the other.
"""

import asyncio
import fcntl
import hashlib
import os
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from stockade.calls.tool import Denied, Failure
from stockade.monitor.state.shared import SharedState
from stockade_policy.decision import deny
from stockade_policy.paths import upwards

POLL_SECONDS = 0.01  # for a turn that another process holds
PATIENCE_SECONDS = 900.0

_SPAN_BYTES = 1 << 22
_FLOCK = struct.Struct("hhqqi4x")


class Turn(Struct, frozen=True):
    """A lock on some folders. A call that needs both kinds takes the program turn first, so that none can deadlock."""

    kind: Literal["program", "change"]
    folders: tuple[str, ...]
    exclusive: bool
    group: str = ""  # calls of one group share the turn with each other


NO_TURN = Turn("change", (), exclusive=False)


def _hash(kind: str, folder: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(f"{kind}:{folder}"), digest_size=5).digest())


@lru_cache(maxsize=256)
def _lock_requests(turn: Turn) -> list[bytes]:
    """Return the byte ranges that the turn locks, each as a packed `struct flock`."""
    mode = fcntl.F_WRLCK if turn.exclusive else fcntl.F_RDLCK
    requests = []
    for folder in turn.folders:
        own = _hash(turn.kind, folder)
        requests.append(_FLOCK.pack(mode, os.SEEK_SET, own * _SPAN_BYTES, _SPAN_BYTES, 0))
        for above in list(upwards(folder))[1:]:
            requests.append(
                _FLOCK.pack(mode, os.SEEK_SET, _hash(turn.kind, above) * _SPAN_BYTES + own % _SPAN_BYTES, 1, 0)
            )
    return requests


@dataclass
class _Held:
    fd: int
    calls: int = 0


class Locks:
    def __init__(self, state_folder: str, state: SharedState | None = None) -> None:
        self._replicas = state
        self._path = os.path.join(state_folder, "locks")
        self._queues: dict[tuple[str, tuple[str, ...]], asyncio.Lock] = {}
        self._groups: dict[Turn, _Held] = {}
        self._released = asyncio.Event()

    @asynccontextmanager
    async def hold(self, turn: Turn) -> AsyncIterator[None]:
        held = await self._acquire(turn)
        held.calls += 1
        try:
            if self._replicas:
                async with self._replicas.hold(turn.kind, turn.folders, PATIENCE_SECONDS):
                    yield
            else:
                yield
        finally:
            held.calls -= 1
            if not held.calls:
                self._groups.pop(turn, None)
                os.close(held.fd)
                self._released.set()

    async def _acquire(self, turn: Turn) -> _Held:
        if turn in self._groups:
            return self._groups[turn]
        # In order of arrival, so that shared turns cannot keep an exclusive one waiting for ever.
        async with self._queues.setdefault((turn.kind, turn.folders), asyncio.Lock()):
            held = self._groups.get(turn) or self._try_acquire(turn) or await self._wait(turn)
        if turn.group:
            self._groups[turn] = held
        return held

    async def _wait(self, turn: Turn) -> _Held:
        for _ in range(int(PATIENCE_SECONDS / POLL_SECONDS)):
            self._released.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._released.wait()
            if held := self._try_acquire(turn):
                return held
        raise Failure(f"Another call has been at work in {', '.join(turn.folders)} all this time. Nothing was done.")

    def _try_acquire(self, turn: Turn) -> _Held | None:
        """Lock all of the turn's ranges or none of them, so that two turns never wait for each other."""
        try:
            fd = self._open()
            try:
                for request in _lock_requests(turn):
                    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, request)
            except OSError:
                os.close(fd)
                raise
        except BlockingIOError:
            return None
        except OSError as error:
            reason = f"{self._path} cannot be locked: {error.strerror}"
            raise Denied(deny("state", reason, "The user can mend that, or set XDG_STATE_HOME.")) from None
        return _Held(fd)

    def _open(self) -> int:
        with suppress(FileNotFoundError):
            return os.open(self._path, os.O_RDWR | os.O_NOFOLLOW)
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
