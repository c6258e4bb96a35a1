"""Gzip for large replies. Starlette's own leaves out event streams, which is how most replies travel."""

import zlib

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

MIN_BYTES = 8192


class Compressing:
    """Holds the headers back until the first piece of the body shows whether it is worth it."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._packer: zlib._Compress | None = None

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._start = message
            return
        body, start, self._start = message.get("body", b""), self._start, None
        if start and len(body) >= MIN_BYTES:
            self._packer, headers = zlib.compressobj(1, wbits=31), MutableHeaders(scope=start)
            headers["content-encoding"], headers["vary"] = "gzip", "accept-encoding"
            del headers["content-length"]
        if self._packer:
            ending = zlib.Z_SYNC_FLUSH if message.get("more_body") else zlib.Z_FINISH
            message = {**message, "body": self._packer.compress(body) + self._packer.flush(ending)}
        if start:
            await self._send(start)
        await self._send(message)
