"""The only way out of a sandbox: the monitor accepts on its listeners, and connects to granted endpoints alone."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from stockade_sandbox import outer_proxy, proxy_request
from stockade_sandbox.loopback import Loopback
from stockade_sandbox.network import (
    LOCALHOST,
    PUBLIC,
    Endpoint,
    Unreachable,
    as_address,
    is_loopback,
    is_public,
    listeners,
)
from stockade_sandbox.network_access import NetworkAccess, PortConnector
from stockade_sandbox.outer_proxy import OuterProxy
from stockade_sandbox.proxy_request import MAX_HEAD, Request
from stockade_sandbox.pump import End
from stockade_sandbox.spec import SandboxSpec

MAX_CONNECTIONS = 256
MAX_REPORTED_ERRORS = 10
CONNECT_SECONDS = 10
LOOKUP_SECONDS = 2  # behind an outer proxy, where names often do not resolve at all

Resolver = Callable[[str, int], Awaitable[list[str]]]
Connector = Callable[[asyncio.Protocol], Awaitable[None]]


_NOT_PUBLIC = "it resolves to an address that is not public, and that address is not granted"


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


async def _connect_through(proxy: OuterProxy, request: Request, protocol: asyncio.Protocol) -> None:
    try:
        await asyncio.wait_for(proxy.connect(request, protocol), CONNECT_SECONDS)
    except (OSError, UnicodeError):
        raise Unreachable(f"{Endpoint(request.host, request.port)}: the outer proxy does not answer") from None


class _SandboxEnd(End):
    """The sandbox's side of a connection. It buffers what arrives until the outer side is connected."""

    def __init__(self, relay: "Relay", connector: Connector | None) -> None:
        self.relay = relay
        self.connector = connector  # None for a connection to the HTTP proxy
        self.buffered = bytearray()
        self.bytes_allowed: int | None = None  # how many more bytes may be passed on
        self.task: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.relay.open.add(self)
        if len(self.relay.open) > MAX_CONNECTIONS:
            transport.abort()
        elif self.connector:
            self.task = asyncio.create_task(self._connect_outer_end())

    def data_received(self, data: bytes) -> None:
        if self.peer:
            if self.bytes_allowed is not None:
                data = data[: self.bytes_allowed]
                self.bytes_allowed -= len(data)
            return super().data_received(data)
        self.buffered += data
        if not self.task and (b"\r\n\r\n" in self.buffered or len(self.buffered) > MAX_HEAD):
            self.task = asyncio.create_task(self._connect_outer_end())
        if self.task:
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.relay.open.discard(self)
        if self.task:
            self.task.cancel()

    async def _connect_outer_end(self) -> None:
        outer = End()
        outer.peer = self
        try:
            await (self.connector or self._serve_as_proxy)(outer)
        except Unreachable as error:
            if len(self.relay.access.trouble) < MAX_REPORTED_ERRORS:
                self.relay.access.trouble[str(error)] = None
            if not self.connector:
                self.transport.write(b"HTTP/1.1 502 Refused by Stockade\r\nContent-Length: 0\r\n\r\n")
            self.transport.close()
            return
        self.peer = outer
        self.data_received(bytes(self.buffered))
        self.buffered.clear()
        if not self.transport.is_closing():
            self.transport.resume_reading()

    async def _serve_as_proxy(self, outer: End) -> None:
        request = proxy_request.parse(bytes(self.buffered))
        proxy = outer_proxy.for_request(request, self.relay.access.proxies)
        if proxy:
            request = await self.relay.checked_for_outer_proxy(request)
        if request.is_tunnel:
            head = b""
            outer.greeting = b"HTTP/1.1 200 Connected\r\n\r\n"
        elif proxy:
            head = proxy.head(request)
            self.bytes_allowed = len(head) + (request.length or 0)  # a second request could name any host
        else:
            head = b"%b %b\r\n" % (request.method, request.head)
        self.buffered[:] = head + request.body  # more may be added while the connection is made
        if proxy:
            await _connect_through(proxy, request, outer)
        else:
            await self.relay.connect(request.host, request.port, outer)


class Relay:
    def __init__(self, access: NetworkAccess, resolver: Resolver = resolve) -> None:
        self.access = access
        self._resolve = resolver
        self._servers: dict[asyncio.Server, int | None] = {}  # each with its port, if that is a shared one
        self.loopback: Loopback | None = None  # the sandbox's own, if it is reachable
        self.open: set[_SandboxEnd] = set()

    async def serve(self, channel: socket.socket, spec: SandboxSpec, connect: PortConnector | None) -> bool:
        """Accept connections on the listeners that the exec shim sends.

        Return False if the sandbox failed before that.
        """
        loopback = self.loopback = Loopback(channel)
        for target in listeners(self.access.endpoints, spec.shared_ports).values():
            if not (listener := await loopback.receive()):
                continue
            if not isinstance(target, int):
                await self.accept(listener, target)
            elif connect:
                await self.accept_shared(listener, target, connect)
        if ready_signal := await loopback.receive():
            ready_signal.close()
        if not spec.reachable:
            loopback.close()
            self.loopback = None
        return bool(ready_signal)

    async def accept(self, listener: socket.socket, endpoint: Endpoint | None) -> None:
        """Forward to `endpoint`, or with none, act as an HTTP proxy."""
        connector = partial(self.connect, endpoint.host, endpoint.port) if endpoint else None
        self._servers[await self._server(listener, connector)] = None

    async def accept_shared(self, listener: socket.socket, port: int, connect: PortConnector) -> None:
        self._servers[await self._server(listener, partial(connect, port))] = port

    async def _server(self, listener: socket.socket, connector: Connector | None) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(lambda: _SandboxEnd(self, connector), sock=listener)

    async def share(self, port: int, connect: PortConnector) -> None:
        """Forward another sandbox's port into this sandbox, unless this sandbox uses that port itself."""
        for host in LOCALHOST:
            if self.loopback:
                with suppress(OSError):
                    await self.accept_shared(await self.loopback.bound((host, port)), port, connect)

    def unshare(self, port: int) -> None:
        for server in [server for server, shared in self._servers.items() if shared == port]:
            server.close()
            del self._servers[server]

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        try:
            grant = self.access.grant_for(host, port)
        except Unreachable:
            # Many programs send requests for their own servers to the proxy.
            if self.loopback and is_loopback(host):
                with suppress(Unreachable):
                    return await self.loopback.connect(host, port, protocol)
            raise
        problem = _NOT_PUBLIC
        try:
            # Connect to the very addresses that were judged, so that a second lookup cannot differ.
            for address in await asyncio.wait_for(self._resolve(host, port), CONNECT_SECONDS):
                if self._may_reach(grant, address):
                    try:
                        opening = asyncio.get_running_loop().create_connection(lambda: protocol, address, port)
                        await asyncio.wait_for(opening, CONNECT_SECONDS)
                        return
                    except OSError as error:
                        problem = "connection refused" if isinstance(error, ConnectionError) else "no answer"
        except (OSError, UnicodeError):
            problem = "the name does not resolve"
        raise Unreachable(f"{Endpoint(host, port)}: {problem}")

    async def checked_for_outer_proxy(self, request: Request) -> Request:
        """Check a request that will go through the outer proxy, and return it in the form to send.

        That proxy resolves names itself, and may find other addresses. So under `public`, it is given the checked
        address.
        """
        wanted = Endpoint(request.host, request.port)
        grant = self.access.grant_for(request.host, request.port)
        addresses: list[str] = []
        if not grant.private:
            with suppress(OSError, UnicodeError):
                addresses = await asyncio.wait_for(self._resolve(request.host, request.port), LOOKUP_SECONDS)
        if not all(self._may_reach(grant, address) for address in addresses):
            raise Unreachable(f"{wanted}: {_NOT_PUBLIC}")
        if grant.host != PUBLIC:
            return request
        if not addresses:
            raise Unreachable(f"{wanted}: the name does not resolve here, so it can be granted only by name")
        return replace(request, host=addresses[0])  # the sandbox chose the name, and may control its DNS

    def _may_reach(self, grant: Endpoint, text: str) -> bool:
        address = as_address(text)
        if address is None:
            return False
        if grant.private or is_public(address):
            return True
        if grant.host == PUBLIC:
            return False
        # Any other address must be granted in its own right.
        granted_hosts = [other.host for other in self.access.endpoints if other.port == grant.port]
        if address.is_loopback and "localhost" in granted_hosts:
            return True
        return any(as_address(host) == address for host in granted_hosts)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        self._servers.clear()
        if self.loopback:
            self.loopback.close()
        for inner in list(self.open):
            with suppress(RuntimeError):
                inner.transport.abort()
                if inner.peer:
                    inner.peer.transport.abort()
