"""The only way out of a sandbox: the front accepts on its listeners, and connects to granted endpoints alone."""

import asyncio
import re
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from stockade_sandbox import pipes
from stockade_sandbox.network import Endpoint, as_address, forwards

MAX_CONNECTIONS = 256
MAX_HEAD = 1 << 16
CONNECT_SECONDS = 10

Resolver = Callable[[str, int], Awaitable[list[str]]]

_REQUEST = re.compile(
    rb"(?:CONNECT |(?P<method>[A-Z]+) http://)(?P<host>[\w.-]{1,253}|\[[\da-fA-F:.]+\])(?::(?P<port>\d{1,5}))?"
    rb"(?P<rest>(?:/\S*)? HTTP/1\.[01]\r\n)"
)
_HOP_HEADERS = re.compile(rb"^(?:proxy-[\w-]+|connection):.*\n", re.IGNORECASE | re.MULTILINE)


class Unreachable(Exception):
    pass


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]


class _End(asyncio.Protocol):
    """One side of a relayed connection. What it receives goes to its peer, no faster than that takes it."""

    transport: asyncio.Transport
    peer: "_End | None" = None
    ended = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.write(data)

    def eof_received(self) -> bool:
        self.ended = True
        if not self.peer or self.peer.ended or self.peer.transport.is_closing():
            return False
        self.peer.transport.write_eof()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if self.peer:
            self.peer.transport.close()

    def pause_writing(self) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.resume_reading()


class _Inner(_End):
    """The sandbox's side. It holds what arrives until the other side is there."""

    def __init__(self, relay: "Relay", endpoint: Endpoint | None) -> None:
        self.relay, self.endpoint, self.held = relay, endpoint, bytearray()
        self.task: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.relay.open.add(self)
        if len(self.relay.open) > MAX_CONNECTIONS:
            transport.abort()
        elif self.endpoint:
            self.task = asyncio.create_task(self._join())

    def data_received(self, data: bytes) -> None:
        if self.peer:
            return super().data_received(data)
        self.held += data
        if not self.task and (b"\r\n\r\n" in self.held or len(self.held) > MAX_HEAD):
            self.task = asyncio.create_task(self._join())
        if self.task:
            self.transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.relay.open.discard(self)
        if self.task:
            self.task.cancel()

    def _proxy_request(self) -> tuple[str, int, bytes]:
        """The host, the port, and what to tell the client once they are reached."""
        head, whole, body = bytes(self.held).partition(b"\r\n\r\n")
        if not whole or not (asked := _REQUEST.match(head + b"\r\n")):
            raise Unreachable("the request is not for an HTTP proxy")
        host, port = asked["host"].decode().strip("[]").rstrip(".").lower(), int(asked["port"] or 80)
        if not asked["method"]:
            self.held[:] = body
            return host, port, b"HTTP/1.1 200 Connected\r\n\r\n"
        # One request for each connection, since the next might be for another host.
        headers = _HOP_HEADERS.sub(b"", (head + b"\r\n")[asked.end() :])
        target = b"/" + asked["rest"].removeprefix(b"/")
        self.held[:] = b"%b %b%bConnection: close\r\n\r\n%b" % (asked["method"], target, headers, body)
        return host, port, b""

    async def _join(self) -> None:
        try:
            host, port, answer = (
                (self.endpoint.host, self.endpoint.port, b"") if self.endpoint else self._proxy_request()
            )
            outer = _End()
            outer.peer = self
            await self.relay.connect(host, port, outer)
        except Unreachable as error:
            if len(self.relay.trouble) < 10:
                self.relay.trouble[str(error)] = None
            if not self.endpoint:
                self.transport.write(b"HTTP/1.1 502 Refused by Stockade\r\nContent-Length: 0\r\n\r\n")
            self.transport.close()
            return
        self.peer = outer
        self.transport.write(answer)
        super().data_received(bytes(self.held))
        self.held.clear()
        if not self.transport.is_closing():
            self.transport.resume_reading()


class Relay:
    def __init__(self, endpoints: Sequence[Endpoint], resolver: Resolver = resolve) -> None:
        self._endpoints, self._resolve = endpoints, resolver
        self._servers: list[asyncio.Server] = []
        self.open: set[_Inner] = set()
        self.trouble: dict[str, None] = {}  # what failed and why, in order

    async def serve(self, channel: socket.socket) -> None:
        """Take the listeners that `network.listening` hands out."""
        for endpoint in (None, *forwards(self._endpoints)):
            await pipes.ready(channel.fileno())
            _, fds, _, _ = socket.recv_fds(channel, 1, 1)
            if not fds:  # the sandbox did not start, which its owner reports
                return
            await self.accept(socket.socket(fileno=fds[0]), endpoint)

    async def accept(self, listener: socket.socket, endpoint: Endpoint | None) -> None:
        """Forward to `endpoint`, or with none, act as an HTTP proxy."""
        listener.set_inheritable(False)
        loop = asyncio.get_running_loop()
        self._servers.append(await loop.create_server(lambda: _Inner(self, endpoint), sock=listener))

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        grant = next((endpoint for endpoint in self._endpoints if endpoint.covers(host, port)), None)
        if grant is None:
            raise Unreachable(f"{Endpoint(host, port)} is not granted")
        problem = "it resolves to an address that is not public, and that address is not granted"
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

    def _may_reach(self, grant: Endpoint, text: str) -> bool:
        address = as_address(text)
        if address is None:
            return False
        named = (other.host for other in self._endpoints if other.port == grant.port)
        return (
            grant.private
            or (address.is_global and not address.is_multicast)
            or any(as_address(host) == address or (host == "localhost" and address.is_loopback) for host in named)
        )

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for inner in list(self.open):
            with suppress(RuntimeError):
                inner.transport.abort()
                if inner.peer:
                    inner.peer.transport.abort()
