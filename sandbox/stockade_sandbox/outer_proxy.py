"""The HTTP proxy that Stockade's environment or the person's git names. No sandbox is given its password."""

import asyncio
import base64
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from stockade_sandbox.network import Endpoint, Unreachable, is_loopback
from stockade_sandbox.proxy_request import MAX_HEAD, Request


@dataclass(frozen=True)
class OuterProxy:
    host: str
    port: int
    authorization: bytes  # a header's line, or nothing

    def head(self, request: Request) -> bytes:
        """Return the request head for the outer proxy.

        It is rebuilt from the host that was checked, so it can name no other.
        """
        target = str(Endpoint(request.host, request.port)).encode()
        if request.is_tunnel:
            return b"CONNECT %b HTTP/1.1\r\nHost: %b\r\n%b\r\n" % (target, target, self.authorization)
        # TRACE would echo the password, and after a body of unknown length another request could follow.
        if request.method.upper() == b"TRACE" or request.length is None:
            raise Unreachable("the outer proxy gets no TRACE and no chunked request without TLS")
        return b"%b http://%b%b%b\r\n" % (request.method, target, request.head, self.authorization)

    async def connect(self, request: Request, protocol: asyncio.Protocol) -> None:
        """Connect to the proxy. For CONNECT, also open the tunnel. The caller sends any other request itself."""
        loop = asyncio.get_running_loop()
        for family, _, _, _, address in await loop.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM):
            with socket.socket(family) as connection:
                connection.setblocking(False)
                try:
                    await loop.sock_connect(connection, address)
                except OSError:
                    continue
                if request.is_tunnel:
                    await loop.sock_sendall(connection, self.head(request))
                    await _expect_success(connection, request)
                await loop.create_connection(lambda: protocol, sock=connection.dup())
                return
        raise ConnectionError


async def _expect_success(connection: socket.socket, request: Request) -> None:
    """Read the proxy's reply to CONNECT, and raise unless it is a success.

    It is read one byte at a time, since what follows the head belongs to the tunnel.
    """
    head = bytearray()
    while not head.endswith(b"\r\n\r\n"):
        byte = await asyncio.get_running_loop().sock_recv(connection, 1)
        if not byte or len(head) > MAX_HEAD:
            raise ConnectionError
        head += byte
    status = head[len(b"HTTP/1.1 ") :][:3].decode(errors="replace")
    if not status.startswith("2"):
        raise Unreachable(f"{Endpoint(request.host, request.port)}: the outer proxy answered {status}")


def is_exempt(endpoint: Endpoint) -> bool:
    """Whether NO_PROXY exempts the endpoint."""
    import urllib.request  # most servers never relay, and it would slow their start

    return bool(urllib.request.proxy_bypass(f"{endpoint.host}:{endpoint.port}"))


def from_environment(scheme: str, endpoint: Endpoint) -> str:
    """Return the URL of the proxy that the environment sets for this endpoint, or an empty string."""
    import urllib.request

    if is_loopback(endpoint.host) or is_exempt(endpoint):
        return ""
    return urllib.request.getproxies().get(scheme, "")


def for_request(request: Request, chosen: Mapping[tuple[str, int], str]) -> OuterProxy | None:
    """Return the outer proxy for a request, if any.

    `chosen` overrides the environment by host and port. An empty URL there means no proxy.
    """
    scheme = "https" if request.is_tunnel else "http"
    url = chosen.get((request.host, request.port))
    if url is None:
        url = from_environment(scheme, Endpoint(request.host, request.port))
    return parse(url, f"Stockade's {scheme.upper()}_PROXY") if url else None


def parse(url: str, source: str, default_port: int = 80) -> OuterProxy:
    unusable = Unreachable(f"{source} is not like http://HOST:PORT")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or default_port
    except ValueError:
        raise unusable from None
    if parts.scheme != "http" or not parts.hostname:
        raise unusable
    authorization = b""
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        authorization = b"Proxy-Authorization: Basic %b\r\n" % base64.b64encode(login.encode())
    return OuterProxy(parts.hostname, port, authorization)
