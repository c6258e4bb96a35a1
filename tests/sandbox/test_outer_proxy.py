import asyncio
import socket

import pytest

from stockade_sandbox.network import Endpoint
from stockade_sandbox.network_access import NetworkAccess
from stockade_sandbox.relay import Relay

LOGIN = b"Proxy-Authorization: Basic bWU6cEB3\r\n"


@pytest.fixture
def chained(monkeypatch):
    """Send bytes through the relay. Gives what the client hears, what the outer proxy gets, and the complaints."""

    def chained(sent, answer=b"HTTP/1.1 200 OK\r\n\r\n"):
        received = bytearray()

        async def company(reader, writer):
            received.extend(await reader.readuntil(b"\r\n\r\n"))
            writer.write(answer + b"reached")
            received.extend(await reader.read())
            writer.close()

        async def resolver(name, port):
            if name == "private.example.test":
                return ["127.0.0.1"]
            raise socket.gaierror

        async def main():
            async with await asyncio.start_server(company, "127.0.0.1", 0) as server:
                for name in ("https_proxy", "http_proxy"):
                    monkeypatch.setenv(name, f"http://me:p%40w@127.0.0.1:{server.sockets[0].getsockname()[1]}")
                monkeypatch.setenv("no_proxy", "direct.example.test")
                relay = Relay(NetworkAccess([Endpoint("*.example.test", 80)]), resolver)
                await relay.accept(proxy := socket.create_server(("127.0.0.1", 0)), None)
                reader, writer = await asyncio.open_connection(*proxy.getsockname())
                writer.write(sent)
                writer.write_eof()
                heard = await asyncio.wait_for(reader.read(), 20)
                writer.close()
                relay.close()
                return heard, bytes(received), "".join(relay.access.trouble)

        return asyncio.run(main())

    return chained


def test_a_tunnel_goes_through_it_with_its_password(chained):
    head = b"CONNECT a.example.test:80 HTTP/1.1\r\nHost: a.example.test:80\r\n"
    assert chained(head + b"\r\nhello") == (b"HTTP/1.1 200 Connected\r\n\r\nreached", head + LOGIN + b"\r\nhello", "")
    heard, _, trouble = chained(head + b"\r\n", b"HTTP/1.1 407 Who?\r\n\r\n")
    assert heard.startswith(b"HTTP/1.1 502") and "answered 407" in trouble


def test_only_one_plain_request_reaches_it(chained):
    head = b"PUT http://a.example.test:80/x HTTP/1.0\r\nContent-Length: 2\r\n"
    heard, received, _ = chained(head + b"\r\nokGET http://other.test/ HTTP/1.0\r\n\r\n")
    assert heard.endswith(b"reached") and received == head + b"Connection: close\r\n" + LOGIN + b"\r\nok"


@pytest.mark.parametrize(
    ("head", "why"),
    [
        (b"CONNECT other.test:80 HTTP/1.1", "not granted"),
        (b"CONNECT private.example.test:80 HTTP/1.1", "not public"),
        (b"CONNECT direct.example.test:80 HTTP/1.1", "does not resolve"),
        (b"TRACE http://a.example.test/ HTTP/1.0", "no TRACE"),
        (b"PUT http://a.example.test/ HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked", "no chunked"),
    ],
)
def test_what_it_is_not_asked(chained, head, why):
    heard, received, trouble = chained(head + b"\r\n\r\n")
    assert heard.startswith(b"HTTP/1.1 502") and not received and why in trouble
