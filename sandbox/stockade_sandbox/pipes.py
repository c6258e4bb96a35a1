"""Reading and writing non-blocking descriptors from the event loop, with no buffers of its own."""

import asyncio
import os


async def ready(fd: int, *, write: bool = False) -> None:
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def wake() -> None:
        if not future.done():
            future.set_result(None)

    if write:
        loop.add_writer(fd, wake)
    else:
        loop.add_reader(fd, wake)
    try:
        await future
    finally:
        if write:
            loop.remove_writer(fd)
        else:
            loop.remove_reader(fd)


async def read(fd: int, most: int = 1 << 16) -> bytes:
    """Return up to `most` bytes, or no bytes at the end of the stream."""
    while True:
        try:
            return os.read(fd, most)
        except BlockingIOError:
            await ready(fd)
        except ConnectionResetError:
            return b""


async def write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            written = os.write(fd, rest)
            rest = rest[written:]
        except BlockingIOError:
            await ready(fd, write=True)


class Reader:
    """Reads a descriptor that is waited on repeatedly. It stays registered with the loop, which saves system calls."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def read(self) -> bytes:
        """Wait for data and return it. Return no bytes at the end of the stream."""
        while True:
            if not self._loop:
                self._loop = asyncio.get_running_loop()
                self._loop.add_reader(self._fd, self._wake)
            self._waiter = self._loop.create_future()
            await self._waiter
            try:
                return os.read(self._fd, 1 << 16)
            except BlockingIOError:
                continue
            except ConnectionResetError:
                return b""

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        else:
            self.release()

    def release(self) -> None:
        """Stop watching the descriptor. Call this before closing it."""
        if self._loop:
            self._loop.remove_reader(self._fd)
        self._loop = None
