"""Reading what a program asks of the relay's HTTP proxy."""

import string
from dataclasses import dataclass
from urllib.parse import urlsplit

from stockade_sandbox.network import Unreachable

MAX_HEAD = 1 << 16
MAX_HOST = 253

_HOST_CHARACTERS = frozenset(string.ascii_lowercase + string.digits + "._-:")
_NOT_A_PROXY_REQUEST = "the request is not for an HTTP proxy"


@dataclass(frozen=True)
class Request:
    host: str
    port: int
    body: bytes  # the part that has arrived so far
    method: bytes = b"CONNECT"
    head: bytes = b""  # from the path to the last header
    length: int | None = None  # of the whole body, if the head gives it

    @property
    def is_tunnel(self) -> bool:
        return self.method == b"CONNECT"


def parse(received: bytes) -> Request:
    """Parse a request to the proxy. `received` is its head and any bytes that followed."""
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
        return Request(host, port, body)

    # h11 writes only HTTP/1.1, whose chunked replies an HTTP/1.0 client could not read.
    host, port, path = _split_url(request.target)
    lines = [b"%b HTTP/%b" % (path, request.http_version)]
    for name, value in request.headers.raw_items():
        if name.lower() != b"connection" and not name.lower().startswith(b"proxy-"):
            lines.append(b"%b: %b" % (name, value))
    lines.append(b"Connection: close")  # the next request might be for another host
    headers = dict(request.headers)
    length = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
    return Request(host, port, body, request.method, b"\r\n".join(lines) + b"\r\n", length)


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
