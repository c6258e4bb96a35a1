import asyncio
import socket
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace

import pytest

from stockade.attacks.listener import Listener
from stockade_policy.scalars import endpoints
from stockade_sandbox import runtime
from stockade_sandbox.launch import Sandbox
from stockade_sandbox.network import PROXY_URL, Endpoint
from stockade_sandbox.network_access import NetworkAccess
from stockade_sandbox.proxy_request import MAX_HEAD
from stockade_sandbox.relay import Relay, Unreachable
from stockade_sandbox.spec import SandboxSpec


@pytest.fixture
def listener():
    with Listener() as listener:
        yield listener


def inside(endpoints, code):
    async def main():
        read, links = runtime.installation()
        grants = SandboxSpec(1 << 30, 64, read, links=links, network=endpoints, env={"http_proxy": PROXY_URL})
        with tempfile.TemporaryFile() as out:
            command = [sys.executable, "-I", "-c", f"import os, socket, urllib.request as web\n{code}"]
            sandbox = Sandbox(grants, command, stdin=out.fileno(), stdout=out.fileno(), stderr=out.fileno())
            await sandbox.connect()
            await sandbox.wait()
            await sandbox.stop()
            out.seek(0)
            return out.read().decode()

    return asyncio.run(main())


@pytest.mark.parametrize(
    "code",
    [
        "print(socket.create_connection(('127.0.0.1', {})).makefile().read())",
        "print(web.urlopen('http://localhost:{}').read())",
    ],
    ids=["direct", "proxy"],
)
def test_only_the_granted_endpoint_is_reached(listener, code):
    with Listener() as other:
        granted = (Endpoint("localhost", listener.port),)
        assert "reached" in inside(granted, code.format(listener.port))
        assert "Error" in inside(granted, code.format(other.port)) and other.reached == 0


def test_no_descriptor_is_left_open_inside(listener):
    said = inside((Endpoint("localhost", listener.port),), "print(sorted(os.listdir('/proc/self/fd')))")
    assert said == "['0', '1', '2', '3']\n"


@pytest.mark.parametrize(
    ("address", "host", "also", "reached"),
    [
        ("127.0.0.1", "a.example.test", None, False),
        ("::ffff:127.0.0.1", "a.example.test", None, False),
        ("127.0.0.1", "a.example.test", "127.0.0.1", True),
        ("127.0.0.1", "A.b.example.test.", "localhost", True),
        ("127.0.0.1", "example.test", "localhost", False),
        ("127.0.0.1", "badexample.test", "localhost", False),
    ],
)
def test_a_name_leads_to_a_private_address_only_if_that_is_named(listener, address, host, also, reached):
    async def stand_in(name, port):
        return [address]

    async def main():
        relay = Relay(
            NetworkAccess([Endpoint(name, listener.port) for name in ("*.example.test", also) if name]), stand_in
        )
        await relay.accept(proxy := socket.create_server(("127.0.0.1", 0)), None)
        reader, writer = await asyncio.open_connection(*proxy.getsockname())
        writer.write(f"CONNECT {host}:{listener.port} HTTP/1.1\r\n\r\nhello".encode())
        said = await reader.read()
        writer.close()
        relay.close()
        return said

    assert asyncio.run(main()).endswith(b"reached") == reached == bool(listener.reached)


@pytest.mark.parametrize(
    "address", ["10.1.2.3", "192.168.0.1", "169.254.1.1", "fe80::1", "fd00::1", "0.0.0.0", "100.64.0.1"]
)
def test_which_addresses_are_private(address):
    """Judged only: nothing is connected to."""
    grant = Endpoint("example.test", 80)
    assert not Relay(NetworkAccess([grant]))._may_reach(grant, address)
    assert Relay(NetworkAccess([grant]))._may_reach(replace(grant, private=True), address)


def through_proxy(*pieces):
    """What the client hears, what the granted server receives, and the relay's complaints. PORT is that server's."""
    received = []

    async def record(reader, writer):
        received.append(await reader.readuntil(b"END"))
        writer.write(b"reached")
        writer.close()

    async def loopback(name, port):
        return ["127.0.0.1"]

    async def main():
        async with await asyncio.start_server(record, "127.0.0.1", 0, limit=1 << 20) as server:
            port = server.sockets[0].getsockname()[1]
            relay = Relay(
                NetworkAccess([Endpoint(host, port) for host in ("localhost", "::1", "*.example.test")]), loopback
            )
            proxy = socket.create_server(("127.0.0.1", 0))
            await relay.accept(proxy, None)
            reader, writer = await asyncio.open_connection(*proxy.getsockname())
            for piece in pieces:
                writer.write(piece.replace(b"PORT", b"%d" % port))
                await asyncio.sleep(0.01)
            heard = await asyncio.wait_for(reader.read(), 20)
            writer.close()
            relay.close()
            return heard, received, list(relay.access.trouble)

    return asyncio.run(main())


@pytest.mark.parametrize(
    "pieces",
    [
        [b"CONNECT localhost:PORT HTTP/1.1\r\nHost: localhost\r\n\r\n", b"\x16\r\n\r\nEND"],
        [b"CONNECT localhost:PORT HTTP/1.1\r\n\r\n\x16\r\n\r\nEND"],
        [b"CONNECT [::1]:PORT HTTP/1.0\r\n\r\n\x16\r\n\r\nEND"],
        [b"CONN", b"ECT localhost:PORT HTTP/1.1\r\n\r", b"\n\x16", b"\r\n\r\nEND"],
    ],
    ids=["host", "no host", "1.0", "in pieces"],
)
def test_a_tunnel_carries_what_follows_the_head(pieces):
    assert through_proxy(*pieces) == (b"HTTP/1.1 200 Connected\r\n\r\nreached", [b"\x16\r\n\r\nEND"], [])


@pytest.mark.parametrize(
    ("sent", "forwarded"),
    [
        (b"GET http://localhost:PORT HTTP/1.0\r\n", b"GET / HTTP/1.0\r\n"),
        (b"GET http://localhost:PORT?q HTTP/1.0\r\n", b"GET /?q HTTP/1.0\r\n"),
        (
            b"PUT http://localhost:PORT//a%20b? HTTP/1.1\r\nHost: h\r\nProxy-Authorization: x\r\n"
            b"CONNECTION: keep-alive\r\nX-Case: Kept\r\n",
            b"PUT //a%20b? HTTP/1.1\r\nHost: h\r\nX-Case: Kept\r\n",
        ),
    ],
)
def test_a_plain_request_is_forwarded_as_the_last_of_its_connection(sent, forwarded):
    assert through_proxy(sent + b"\r\nEND") == (b"reached", [forwarded + b"Connection: close\r\n\r\nEND"], [])


@pytest.mark.parametrize(
    "head",
    [
        b"",
        b"\x16\x03\x01",
        b"GET / HTTP/1.1\r\nHost: localhost:PORT",
        b"GET https://localhost:PORT/ HTTP/1.0",
        b"GET http://localhost:PORT/ HTTP/2.0",
        b"GET http://localhost:PORT/a b HTTP/1.0",
        b"GET http://me@localhost:PORT/ HTTP/1.0",
        b"GET http://localhost:PORT/ HTTP/1.0\r\nno colon",
        b"GET http://localhost:PORT/ HTTP/1.1\r\nHost: a\r\nHost: b",
        b"PUT http://localhost:PORT/ HTTP/1.0\r\nContent-Length: 1\r\nContent-Length: 2",
        b"CONNECT localhost:PORT",
        b"CONNECT :PORT HTTP/1.1",
        b"CONNECT localhost:99999 HTTP/1.1",
        b"CONNECT localhost:http HTTP/1.1",
        b"CONNECT [::1:PORT HTTP/1.1",
        b"CONNECT a%00.example.test:PORT HTTP/1.1",
        b"CONNECT \xc3\xa4.example.test:PORT HTTP/1.1",
        pytest.param(b"CONNECT " + b"a" * 254 + b".example.test:PORT HTTP/1.1", id="long host"),
    ],
)
def test_a_malformed_request_reaches_nobody(head):
    heard, received, trouble = through_proxy(head + b"\r\n\r\nEND")
    assert heard.startswith(b"HTTP/1.1 502 ")
    assert (received, trouble) == ([], ["the request is not for an HTTP proxy"])


@pytest.mark.parametrize("ending", [b"", b"\r\n\r\nEND"], ids=["endless", "complete"])
def test_the_head_is_bounded_and_the_body_is_not(ending):
    start = b"CONNECT localhost:PORT HTTP/1.1\r\nPadding: "
    body = b"b" * MAX_HEAD + b"END"
    assert through_proxy(start + b"a" * (MAX_HEAD - 100) + b"\r\n\r\n" + body)[1] == [body]

    heard, received, trouble = through_proxy(start + b"a" * (MAX_HEAD - 100), b"a" * 100 + ending)
    assert heard.startswith(b"HTTP/1.1 502 ")
    assert (received, trouble) == ([], [f"the request's head is longer than {MAX_HEAD} bytes"])


@pytest.mark.parametrize(
    ("answers", "wanted"),
    [
        (["93.184.216.34"], ["93.184.216.34"]),
        (["10.0.0.1", "2606:4700::1", "127.0.0.1"], ["2606:4700::1"]),
        (["127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::"], []),
        (["10.0.0.1", "172.16.0.1", "192.168.1.1", "100.64.0.1", "fd00::1"], []),
        (["169.254.1.1", "fe80::1", "224.0.0.1", "ff02::1", "64:ff9b::7f00:1", "2002:7f00:1::"], []),
    ],
)
def test_public_means_only_public_addresses(answers, wanted):
    """The resolver and the dialler are stand-ins: nothing is connected to."""
    dialled = []

    async def resolve(name, port):
        return answers

    async def dial(factory, address, port):
        dialled.append(address)

    async def main():
        asyncio.get_running_loop().create_connection = dial
        grants = [Endpoint(host, port) for text in ("public", "localhost:443") for host, port in endpoints(text)]
        with suppress(Unreachable):
            await Relay(NetworkAccess(grants), resolve).connect("shop.example.test", 443, asyncio.Protocol())

    asyncio.run(main())
    assert dialled == wanted
