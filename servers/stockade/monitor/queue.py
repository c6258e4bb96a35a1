"""A bounded queue for long calls, so that they use up neither the workers nor the descriptors."""

import asyncio

from stockade.calls.tool import Denied
from stockade_policy.decision import deny

MAX_WAITING = 500


class Queue:
    def __init__(self, at_once: int) -> None:
        self._slots = asyncio.Semaphore(at_once)
        self._waiting = 0

    async def __aenter__(self) -> None:
        if self._waiting >= MAX_WAITING:
            raise Denied(deny("queue", f"{MAX_WAITING} long calls are waiting already", "Wait for their replies."))
        self._waiting += 1
        try:
            await self._slots.acquire()
        finally:
            self._waiting -= 1

    async def __aexit__(self, *_: object) -> None:
        self._slots.release()
