"""Hands the messages of one stdio connection to the SDK's server, each request in a task of its own.

The SDK's dispatcher fixes a connection to the protocol version of its first request, which fails a
client that probes and then falls back. Here each request says which version it speaks.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import anyio
import mcp_types as types
from mcp.server.connection import Connection, NotifyOnlyOutbound
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.runner import ServerRunner, modern_error_data
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import InboundLadderRejection, classify_inbound_request
from mcp.shared.transport_context import TransportContext

from stockade.calls.schema import Json
from stockade.protocol import wire
from stockade.protocol.stdio import Stdio

MAX_OPEN_REQUESTS = 1024
MAX_OPEN_SIZES = 4  # open requests may together hold this many times `limits.request_bytes`
DRAIN_SECONDS = 2.0

Params = Mapping[str, Any] | None
Send = Callable[[dict[str, object]], None]


class Dispatcher:
    def __init__(self, server: Server[Any], request_bytes: int) -> None:
        self._server = server
        self._stdio = Stdio(request_bytes)
        options = server.create_initialization_options(
            NotificationOptions(prompts_changed=True, resources_changed=True, tools_changed=True)
        )
        self._connection = Connection.for_loop(self)
        self._runner = ServerRunner(server, self._connection, None, init_options=options)
        self._bytes_left = MAX_OPEN_SIZES * request_bytes
        self._open: dict[wire.Id, asyncio.Task[None]] = {}
        self._awaited_responses: dict[object, asyncio.Future[wire.Message]] = {}
        self._ids = itertools.count(1)

    async def run(self) -> None:
        try:
            while await self._receive():
                pass
            if self._open:  # a script that closes its end at once still gets its replies
                await asyncio.wait(self._open.values(), timeout=DRAIN_SECONDS)
            with anyio.move_on_after(DRAIN_SECONDS):
                await self._stdio.flush()
        finally:
            for task in self._open.values():
                task.cancel()
            await asyncio.gather(*self._open.values(), return_exceptions=True)
            self._stdio.close()

    async def _receive(self) -> bool:
        """Read and route one line. Return False at the end of the input."""
        try:
            if not (line := await self._stdio.read()):
                return False
            if wire.is_batch(line):
                await self._route_batch(line)
            elif not line.isspace():
                await self._route(wire.parse(line), len(line), self._stdio.write)
        except wire.Rejected as rejected:
            self._stdio.write(rejected.reply)
        return True

    async def _route_batch(self, line: bytes) -> None:
        replies: list[dict[str, object]] = []
        earlier = set(self._open.values())
        agreed_version = self._connection.protocol_version if self._connection.client_params else ""
        for member in wire.split(line, agreed_version):
            try:
                await self._route(wire.parse_member(member), len(member), replies.append)
            except wire.Rejected as rejected:
                replies.append(rejected.reply)

        def ended(_: object) -> None:
            if replies:
                self._stdio.write_batch(replies)

        asyncio.gather(*(set(self._open.values()) - earlier), return_exceptions=True).add_done_callback(ended)

    async def _route(self, message: wire.Message, length: int, send: Send) -> None:
        params = message.params or {}
        if not message.method:
            if answer := self._awaited_responses.pop(message.id, None):
                answer.set_result(message)
        elif isinstance(message.id, str | int):
            task = self._start_request(message.id, message, length, send)
            if message.method == "initialize":  # a request sent right behind `initialize` must find it done
                await task
        elif message.method == "notifications/cancelled":
            request_id = params.get("requestId")
            if (
                isinstance(request_id, str | int)
                and request_id in self._open
                and not self._open[request_id].cancelling()
            ):
                self._open[request_id].cancel()
        else:
            exchange = _Exchange(self, None, params, can_send_request=False)
            await self._runner.on_notify(exchange, message.method, message.params)

    def _start_request(self, request_id: wire.Id, message: wire.Message, length: int, send: Send) -> asyncio.Task[None]:
        if request_id in self._open:
            raise wire.Rejected(types.INVALID_REQUEST, "That id belongs to a request that is still open.", None)
        if len(self._open) >= MAX_OPEN_REQUESTS or length > self._bytes_left:
            raise wire.Rejected(types.INVALID_REQUEST, "Too many open requests. Wait for replies.", request_id)

        def ended(_: object) -> None:
            self._bytes_left += length
            del self._open[request_id]

        self._bytes_left -= length
        task = self._open[request_id] = asyncio.create_task(self._respond(request_id, message, send))
        task.add_done_callback(ended)
        return task

    async def _respond(self, request_id: wire.Id, message: wire.Message, send: Send) -> None:
        try:
            reply = {"result": await self._handle(request_id, message.method, message.params)}
        except Exception as error:
            reply = {"error": modern_error_data(error).model_dump(mode="json", exclude_none=True)}
        send({"id": request_id, **reply})

    async def _handle(self, request_id: wire.Id, method: str, params: Json | None) -> Json:
        meta = (params or {}).get("_meta")
        meta = meta if isinstance(meta, dict) else {}
        if method == "initialize" or types.PROTOCOL_VERSION_META_KEY not in meta:
            exchange = _Exchange(self, request_id, meta, can_send_request=True)
            return await self._runner.on_request(exchange, method, params)
        route = classify_inbound_request({"method": method, "params": params})
        if isinstance(route, InboundLadderRejection):
            raise MCPError(route.code, route.message, route.data)
        connection = Connection.from_envelope(
            route.protocol_version, route.client_info, route.client_capabilities, outbound=NotifyOnlyOutbound(self)
        )
        exchange = _Exchange(self, request_id, meta, can_send_request=False)
        # No handler of ours leaves anything on the connection's exit stack, so `serve_one` would close it for nothing.
        return await ServerRunner(self._server, connection, None).on_request(exchange, method, params)

    async def notify(self, method: str, params: Params, opts: CallOptions | None = None) -> None:
        self._stdio.write({"method": method, "params": params or {}})

    async def announce(self, method: str) -> None:
        """Notify a client that has sent `initialize`. A stateless client must subscribe instead."""
        if self._connection.client_params:
            await self.notify(method, None)

    async def send_raw_request(self, method: str, params: Params, opts: CallOptions | None = None) -> Json:
        request_id = next(self._ids)
        answer = self._awaited_responses[request_id] = asyncio.Future[wire.Message]()
        self._stdio.write({"id": request_id, "method": method, "params": params or {}})
        try:
            message = await asyncio.wait_for(asyncio.shield(answer), (opts or {}).get("timeout"))
        finally:
            if self._awaited_responses.pop(request_id, None):
                await self.notify("notifications/cancelled", {"requestId": request_id})
        if message.result is None:
            raise MCPError(types.INTERNAL_ERROR, f"The client could not answer {method}.")
        return message.result


@dataclass
class _Exchange:
    """One message's way back to the client, in the shape that the SDK asks for."""

    dispatcher: Dispatcher
    request_id: wire.Id | None
    meta: Json
    can_send_request: bool

    transport = TransportContext(kind="stdio", can_send_request=True)
    message_metadata = None

    @cached_property
    def cancel_requested(self) -> anyio.Event:
        return anyio.Event()  # never set: a cancelled request's task is cancelled

    async def notify(self, method: str, params: Params, opts: CallOptions | None = None) -> None:
        await self.dispatcher.notify(method, params)

    async def send_raw_request(self, method: str, params: Params, opts: CallOptions | None = None) -> Json:
        return await self.dispatcher.send_raw_request(method, params, opts)

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        params = {
            "progressToken": self.meta.get("progressToken"),
            "progress": progress,
            "total": total,
            "message": message,
        }
        await self.notify("notifications/progress", {key: value for key, value in params.items() if value is not None})
