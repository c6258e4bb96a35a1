"""Lines on stdin and stdout. The SDK's own transport is slower, has no bounds, and drops bad lines."""

import asyncio
import os
import stat
from collections import deque
from contextlib import suppress
from functools import partial

import mcp_types as types
import msgspec

from stockade.calls.text import size
from stockade.protocol import wire
from stockade_sandbox import pipes

MAX_UNSENT_LINES = 64


class Stdio:
    def __init__(self, request_bytes: int) -> None:
        # Move the protocol off descriptor 1, so that a stray print or a child process cannot write into it.
        self._in = os.dup(0)
        self._out = os.dup(1)
        os.dup2(2, 1)
        self._was_blocking = {fd: os.get_blocking(fd) for fd in (self._in, self._out)}
        for fd in self._was_blocking:
            os.set_blocking(fd, False)
        self._limit = request_bytes
        self._reader = pipes.Reader(self._in)
        mode = os.fstat(self._in).st_mode
        can_be_polled = stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
        self._read_more = self._reader.read if can_be_polled else partial(pipes.read, self._in)
        self._pieces: deque[bytes] = deque()
        self._unsent: deque[bytes] = deque()
        self._sender: asyncio.Task[None] | None = None

    async def read(self) -> bytes:
        """Return one line, or no bytes at the end of the input. A line that is too long is consumed and `Rejected`."""
        if len(self._unsent) > MAX_UNSENT_LINES:  # a client that does not read must not make replies pile up
            await self.flush()
        if self._pieces:
            await asyncio.sleep(0)  # a flood must not keep the calls that it starts from running
        line = bytearray()
        length = 0
        while True:
            if not self._pieces:
                data = await self._read_more()
                self._pieces += data.splitlines(keepends=True)
            piece = self._pieces.popleft() if self._pieces else b""
            line += piece
            length += len(piece)
            if length > self._limit:
                del line[wire.EDGE_BYTES : -wire.EDGE_BYTES]  # only the ends are needed, to find the id
            if not piece or piece.endswith(b"\n"):
                break
        if length > self._limit:
            message = f"The message is larger than {size(self._limit)} (limits.request_bytes). Send it in parts."
            raise wire.reject(types.INVALID_REQUEST, message, bytes(line))
        return bytes(line)

    def write(self, message: dict[str, object]) -> None:
        self._write_line({"jsonrpc": "2.0", **message})

    def write_batch(self, messages: list[dict[str, object]]) -> None:
        self._write_line([{"jsonrpc": "2.0", **message} for message in messages])

    def _write_line(self, value: object) -> None:
        """Write or queue the line without waiting, so that no cancellation can cut it in half."""
        data = msgspec.json.encode(value) + b"\n"
        if not self._unsent:
            try:
                written = os.write(self._out, data)
            except (BlockingIOError, ConnectionError):
                written = 0
            if written == len(data):
                return
            data = data[written:]
            self._sender = asyncio.create_task(self._send())
        self._unsent.append(data)

    async def _send(self) -> None:
        while self._unsent:
            with suppress(ConnectionError):
                await pipes.write(self._out, self._unsent[0])
            self._unsent.popleft()

    async def flush(self) -> None:
        """Wait until all lines have been sent."""
        if self._sender and self._unsent:
            await asyncio.shield(self._sender)

    def close(self) -> None:
        self._reader.release()
        for fd, blocking in self._was_blocking.items():  # a terminal is shared with the user's shell
            os.set_blocking(fd, blocking)
