"""Reading and writing non-blocking descriptors from the event loop, with no buffers of its own."""

import asyncio
import os


async def ready(fd: int, *, write: bool = False) -> None:
    loop = asyncio.get_running_loop()
    add, remove = (loop.add_writer, loop.remove_writer) if write else (loop.add_reader, loop.remove_reader)
    future = loop.create_future()
    add(fd, lambda: None if future.done() else future.set_result(None))
    try:
        await future
    finally:
        remove(fd)


async def read(fd: int, most: int = 1 << 16) -> bytes:
    """Up to `most` bytes, or none at the end."""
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
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            await ready(fd, write=True)
