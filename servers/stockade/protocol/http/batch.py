"""A batch over HTTP, which the SDK does not take. Each message is a request of its own, and the replies are merged."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec
from starlette.types import Message, Send

from stockade.protocol import wire

Serve = Callable[[bytes, wire.Message, Send], Awaitable[None]]

_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Batch:
    def __init__(self, send: Send) -> None:
        self._send = send
        self._status = 0  # the status of our response, once that has begun

    async def serve(self, members: list[bytes], serve: Serve) -> None:
        await asyncio.gather(*(self._serve_member(member, serve) for member in members))
        await self._begin(202, [])  # takes effect only if no member had a reply
        await self._send({"type": "http.response.body"})

    async def _serve_member(self, body: bytes, serve: Serve) -> None:
        is_stream = False

        async def send(message: Message) -> None:
            nonlocal is_stream
            if message["type"] == "http.response.start":
                is_stream = dict(message["headers"]).get(b"content-type", b"").startswith(b"text/event-stream")
                if message["status"] == 404:  # tells the client to start a new session
                    await self._begin(404, [])
            elif piece := message.get("body"):
                await self._write(piece if is_stream else _event(piece))

        try:
            await serve(body, wire.parse_member(body), send)
        except wire.Rejected as rejected:
            await self._write(_event(msgspec.json.encode({"jsonrpc": "2.0", **rejected.reply})))

    async def _begin(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._status:
            self._status = status
            await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, events: bytes) -> None:
        await self._begin(200, _STREAM)
        if self._status == 200:
            await self._send({"type": "http.response.body", "body": events, "more_body": True})


def _event(message: bytes) -> bytes:
    return b"event: message\ndata: %b\n\n" % message
