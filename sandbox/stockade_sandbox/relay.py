"""The only way out of a sandbox: the monitor accepts on its listeners, and connects to granted endpoints alone."""

import asyncio
import socket
import string
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from stockade_sandbox import pipes
from stockade_sandbox.network import Endpoint, as_address, forwards

MAX_CONNECTIONS = 256
MAX_HEAD = 1 << 16
MAX_HOST = 253
MAX_TROUBLES = 10
CONNECT_SECONDS = 10

Resolver = Callable[[str, int], Awaitable[list[str]]]

_HOST_CHARACTERS = frozenset(string.ascii_lowercase + string.digits + "._-:")
_NOT_A_PROXY_REQUEST = "the request is not for an HTTP proxy"


class Unreachable(Exception):
    pass


@dataclass(frozen=True)
class _Route:
    host: str
    port: int
    to_server: bytes
    to_client: bytes = b""  # sent once the server is reached


def _proxy_route(received: bytes) -> _Route:
    """Where a request to the proxy goes. `received` is its head and whatever came behind that."""
    import h11  # most servers never relay, and it would slow their start

    if received.startswith(b"CONNECT "):
        # Many clients send CONNECT without a Host header, which h11 accepts only from HTTP/1.0.
        line, newline, rest = received.partition(b"\r\n")
        received = line.replace(b" HTTP/1.1", b" HTTP/1.0") + newline + rest
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
    parser.receive_data(received[:MAX_HEAD])
    try:
        request = parser.next_event()
    except h11.RemoteProtocolError:
        raise Unreachable(_NOT_A_PROXY_REQUEST) from None
    if not isinstance(request, h11.Request):
        raise Unreachable(f"the request's head is longer than {MAX_HEAD} bytes")
    if request.http_version not in (b"1.0", b"1.1"):
        raise Unreachable(_NOT_A_PROXY_REQUEST)
    body = parser.trailing_data[0] + received[MAX_HEAD:]

    if request.method == b"CONNECT":
        host, port, _ = _split_url(b"http://" + request.target)
        return _Route(host, port, body, b"HTTP/1.1 200 Connected\r\n\r\n")

    # h11 writes only HTTP/1.1, whose chunked replies an HTTP/1.0 client could not read.
    host, port, path = _split_url(request.target)
    lines = [b"%b %b HTTP/%b" % (request.method, path, request.http_version)]
    for name, value in request.headers.raw_items():
        if name.lower() != b"connection" and not name.lower().startswith(b"proxy-"):
            lines.append(b"%b: %b" % (name, value))
    lines.append(b"Connection: close")  # the next request might be for another host
    return _Route(host, port, b"\r\n".join(lines) + b"\r\n\r\n" + body)


def _split_url(url: bytes) -> tuple[str, int, bytes]:
    """The host, the port, and the path with its query."""
    if not url.startswith(b"http://"):
        raise Unreachable(_NOT_A_PROXY_REQUEST)
    try:
        parts = urlsplit(url.decode("ascii"))
        port = 80 if parts.port is None else parts.port
    except ValueError:
        raise Unreachable(_NOT_A_PROXY_REQUEST) from None
    host = (parts.hostname or "").rstrip(".")
    if "@" in parts.netloc or not 0 < len(host) <= MAX_HOST or not _HOST_CHARACTERS.issuperset(host):
        raise Unreachable(_NOT_A_PROXY_REQUEST)
    path = url.removeprefix(b"http://" + parts.netloc.encode())
    return host, port, b"/" + path.removeprefix(b"/")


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
        self.relay = relay
        self.endpoint = endpoint
        self.held = bytearray()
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

    async def _join(self) -> None:
        outer = _End()
        outer.peer = self
        try:
            if self.endpoint:
                route = _Route(self.endpoint.host, self.endpoint.port, bytes(self.held))
            else:
                route = _proxy_route(bytes(self.held))
            self.held[:] = route.to_server  # more may be added while the connection is made
            await self.relay.connect(route.host, route.port, outer)
        except Unreachable as error:
            if len(self.relay.trouble) < MAX_TROUBLES:
                self.relay.trouble[str(error)] = None
            if not self.endpoint:
                self.transport.write(b"HTTP/1.1 502 Refused by Stockade\r\nContent-Length: 0\r\n\r\n")
            self.transport.close()
            return
        self.peer = outer
        self.transport.write(route.to_client)
        super().data_received(bytes(self.held))
        self.held.clear()
        if not self.transport.is_closing():
            self.transport.resume_reading()


class Relay:
    def __init__(self, endpoints: Sequence[Endpoint], resolver: Resolver = resolve) -> None:
        self._endpoints = endpoints
        self._resolve = resolver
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
        if grant.private or (address.is_global and not address.is_multicast):
            return True
        # Any other address must be granted in its own right.
        granted_hosts = [other.host for other in self._endpoints if other.port == grant.port]
        if address.is_loopback and "localhost" in granted_hosts:
            return True
        return any(as_address(host) == address for host in granted_hosts)

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for inner in list(self.open):
            with suppress(RuntimeError):
                inner.transport.abort()
                if inner.peer:
                    inner.peer.transport.abort()
