"""MCP over stdin and stdout. The SDK's own transport is slower, has no bounds, and drops bad lines."""

import asyncio
import os
from collections import deque
from contextlib import suppress
from typing import Any, Self

import anyio
import mcp_types as types
import msgspec
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.runner import serve_dual_era_loop, serve_loop
from mcp.shared.message import SessionMessage

from stockade.core.text import size
from stockade.front import wire
from stockade_sandbox import pipes

MAX_OPEN = 1024
MAX_OPEN_SIZES = 4  # open requests may together hold this many times `limits.request_bytes`
DRAIN_SECONDS = 2.0


class _Lines:
    def __init__(self, fd: int, most: int) -> None:
        self._fd, self._most = fd, most
        self._whole: deque[bytes] = deque()

    async def next(self) -> bytes:
        """One line. Raises EOFError at the end, and `Rejected` once a line that is too long has passed."""
        if len(self._whole) > 1:
            await asyncio.sleep(0)  # a flood must not keep the calls that it starts from running
        line, length = bytearray(), 0
        while True:
            if not self._whole:
                self._whole += (await pipes.read(self._fd)).splitlines(keepends=True)
            piece = self._whole.popleft() if self._whole else b""
            line += piece
            length += len(piece)
            if length > self._most:
                del line[wire.EDGE : -wire.EDGE]
            if not length:
                raise EOFError
            if not piece or piece.endswith(b"\n"):
                break
        if length > self._most:
            message = f"The message is larger than {size(self._most)} (limits.request_bytes). Send it in parts."
            raise wire.reject(types.INVALID_REQUEST, message, bytes(line))
        return bytes(line)


class Stdio:
    """Both of the SDK's streams. It outlives a serving loop, so closing it does nothing."""

    def __init__(self, request_bytes: int) -> None:
        # A stray print, or a child, must not reach the protocol.
        self._in, self._out = os.dup(0), os.dup(1)
        os.dup2(2, 1)
        self._lines = _Lines(self._in, request_bytes)
        self._room = MAX_OPEN_SIZES * request_bytes
        self._open: dict[str | int | None, int] = {}
        self._writing = asyncio.Lock()
        self._held: SessionMessage | None = None
        self._handshake = False

    async def serve(self, server: Server[Any]) -> None:
        """Serve the stateless protocol until an `initialize` comes, as it does after a probe that timed out."""
        blocking = {fd: os.get_blocking(fd) for fd in (self._in, self._out)}
        try:
            for fd in blocking:
                os.set_blocking(fd, False)
            options = server.create_initialization_options(NotificationOptions())
            await serve_dual_era_loop(server, self, self, lifespan_state=None, init_options=options)
            if self._held:
                self._handshake = True
                await serve_loop(server, self, self, lifespan_state=None, init_options=options)
        finally:
            for fd, was in blocking.items():  # a terminal is shared with the user's shell
                os.set_blocking(fd, was)

    async def receive(self) -> SessionMessage:
        if self._held:
            if not self._handshake:
                raise anyio.EndOfStream
            held, self._held = self._held, None
            return held
        while True:
            try:
                line = await self._lines.next()
                if not line.isspace():
                    message = wire.parse(line)
                    opening = isinstance(message, types.JSONRPCRequest) and message.method == "initialize"
                    if opening and not self._handshake:
                        self._held = SessionMessage(message)
                        raise EOFError
                    self._track(message, len(line))
                    return SessionMessage(message)
            except wire.Rejected as rejected:
                await self._write(rejected.error)
            except EOFError:
                await self._drain()
                raise anyio.EndOfStream from None

    def _track(self, message: types.JSONRPCMessage, length: int) -> None:
        if isinstance(message, types.JSONRPCRequest):
            if message.id in self._open:
                raise wire.Rejected(types.INVALID_REQUEST, "That id belongs to a request that is still open.", None)
            if len(self._open) >= MAX_OPEN or length > self._room:
                raise wire.Rejected(types.INVALID_REQUEST, "Too many open requests. Wait for replies.", message.id)
            self._open[message.id] = length
            self._room -= length
        elif isinstance(message, types.JSONRPCNotification) and message.method == "notifications/cancelled":
            request_id = (message.params or {}).get("requestId")
            if isinstance(request_id, str | int):
                self._room += self._open.pop(request_id, 0)

    async def _drain(self) -> None:
        """Let a script that closes its end at once still get its replies."""
        with anyio.move_on_after(DRAIN_SECONDS):
            while self._open:
                await asyncio.sleep(0.01)

    async def send(self, item: SessionMessage) -> None:
        await self._write(item.message)
        if isinstance(item.message, types.JSONRPCResponse | types.JSONRPCError):
            self._room += self._open.pop(item.message.id, 0)

    async def _write(self, message: types.JSONRPCMessage) -> None:
        if isinstance(message, types.JSONRPCResponse):
            data = msgspec.json.encode({"jsonrpc": "2.0", "id": message.id, "result": message.result})
        else:
            data = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        data += b"\n"
        async with self._writing:
            with suppress(ConnectionError):
                with suppress(BlockingIOError):
                    data = data[os.write(self._out, data) :]
                if data:
                    with anyio.CancelScope(shield=True):  # half a line would ruin the next one
                        await pipes.write(self._out, data)

    async def __anext__(self) -> SessionMessage:
        try:
            return await self.receive()
        except anyio.EndOfStream:
            raise StopAsyncIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def aclose(self) -> None:
        pass
