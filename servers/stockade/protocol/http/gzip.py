"""Gzip for large replies. Starlette's own leaves out event streams, which is how most replies travel."""

import zlib
from typing import Protocol

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

MIN_BYTES = 8192
_GZIP_FORMAT = 16 + zlib.MAX_WBITS


class _Compressor(Protocol):
    """What `zlib.compressobj` returns, which has no public name."""

    def compress(self, data: bytes, /) -> bytes: ...

    def flush(self, mode: int, /) -> bytes: ...


class Compressing:
    """A `send` that compresses.

    It holds the headers back until the body's first piece shows whether that is worth it.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._compressor: _Compressor | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        body = message.get("body", b"")
        start = self._start
        self._start = None
        if start and len(body) >= MIN_BYTES:
            self._compressor = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_GZIP_FORMAT)
            headers = MutableHeaders(scope=start)
            headers["content-encoding"] = "gzip"
            headers["vary"] = "accept-encoding"
            del headers["content-length"]
        if self._compressor:
            ending = zlib.Z_SYNC_FLUSH if message.get("more_body") else zlib.Z_FINISH
            message = {**message, "body": self._compressor.compress(body) + self._compressor.flush(ending)}
        if start:
            await self._send(start)
        await self._send(message)
