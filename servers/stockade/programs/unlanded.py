"""Lands what running jobs have written, before a call looks at the grants. The jobs may be another Stockade's.

Each live layer has a socket in `programs/live`, and beside it the list of its grants (JSON, format 1). Connecting to
the socket asks for a landing. The layer's owner sends one byte when the landing begins, and closes the connection when
it is over.
"""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from stockade.calls.frames import pack, unpack
from stockade_policy.paths import join, overlaps

ACKNOWLEDGE_SECONDS = 5.0  # how long to wait for the first byte, which a suspended Stockade never sends


class _Listed(Struct, frozen=True):
    roots: tuple[str, ...]
    version: int = 1


class LandingRequests:
    def __init__(self, programs_folder: str) -> None:
        self._folder = join(programs_folder, "live")

    @asynccontextmanager
    async def offering(self, roots: Sequence[str], land: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """While the block runs, let any Stockade trigger `land` for these roots."""

        async def serve(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with closing(writer):
                writer.write(b".")
                await land()

        name = os.urandom(8).hex()
        base = join(self._folder, name)
        async with AsyncExitStack() as stack:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            stack.callback(_remove, base)
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(stack.enter_context(self._address(name)))  # from Python 3.13 on, the server uses it again
            stack.callback((await asyncio.start_unix_server(serve, sock=listener.dup())).close)
            Path(f"{base}.draft").write_bytes(pack(_Listed(tuple(roots))))
            os.rename(f"{base}.draft", f"{base}.json")
            yield

    @contextmanager
    def _address(self, name: str) -> Iterator[str]:
        """Yield a short address for the socket, since a socket's path may have only 107 bytes."""
        fd = os.open(self._folder, os.O_PATH)
        try:
            yield f"/proc/self/fd/{fd}/{name}.socket"
        finally:
            os.close(fd)

    async def land(self, roots: Sequence[str]) -> None:
        if not os.access(self._folder, os.F_OK):  # no job has ever run: cheaper than an exception
            return
        try:
            names = [name.removesuffix(".json") for name in os.listdir(self._folder) if name.endswith(".json")]
        except OSError:
            return
        for name in names:
            with suppress(OSError, ValueError):  # the job has just ended
                if any(overlaps(root, roots) for root in _roots_in(join(self._folder, f"{name}.json"))):
                    await self._request_landing(name)

    async def _request_landing(self, name: str) -> None:
        loop = asyncio.get_running_loop()
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            try:
                with self._address(name) as address:
                    connection.connect(address)
            except ConnectionRefusedError:  # its Stockade was killed
                _remove(join(self._folder, name))
                return
            await asyncio.wait_for(loop.sock_recv(connection, 1), ACKNOWLEDGE_SECONDS)
            await loop.sock_recv(connection, 1)


@lru_cache(maxsize=1024)
def _roots_in(path: str) -> tuple[str, ...]:
    return unpack(Path(path).read_bytes(), _Listed).roots


def _remove(base: str) -> None:
    for ending in (".json", ".socket"):
        Path(base + ending).unlink(missing_ok=True)
