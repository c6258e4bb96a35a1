import asyncio
import socket
import sys
import tempfile
from dataclasses import replace

import pytest

from stockade.attacks.listener import Listener
from stockade_sandbox import runtime
from stockade_sandbox.launch import Sandbox
from stockade_sandbox.network import PROXY_URL, Endpoint
from stockade_sandbox.relay import Relay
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
        relay = Relay([Endpoint(name, listener.port) for name in ("*.example.test", also) if name], stand_in)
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
    assert not Relay([grant])._may_reach(grant, address)
    assert Relay([grant])._may_reach(replace(grant, private=True), address)
