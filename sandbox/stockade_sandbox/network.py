"""Granted endpoints, and where each appears inside a sandbox, which has only a loopback of its own."""

import ipaddress
import sys
from collections.abc import Sequence
from dataclasses import dataclass

Address = tuple[str, int]

PROXY: Address = ("127.0.0.2", 3128)
PROXY_URL = f"http://{PROXY[0]}:{PROXY[1]}"
_FIRST_UNPRIVILEGED_PORT = 1024
_PRIVILEGED_PORT_OFFSET = 20_000  # a sandbox cannot listen on a privileged port

# Runs first in the sandbox: opens the listeners in its network, hands them out, and becomes the command.
_LISTEN = """\
import os, signal, socket, sys
channel = socket.socket(fileno=int(sys.argv[1]))
for address in sys.argv[2].split():
    host, port = address.split(':')
    listener = socket.socket()
    listener.bind((host, int(port)))
    listener.listen(128)
    socket.send_fds(channel, [b'.'], [listener.fileno()])
channel.close()
for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
    signal.signal(number, signal.SIG_DFL)
os.execv(sys.argv[3], sys.argv[3:])
"""


@dataclass(frozen=True)
class Endpoint:
    host: str  # a name in lower case, an address, or `*.domain`
    port: int
    private: bool = False  # whether the name may resolve to an address that is not public

    def covers(self, host: str, port: int) -> bool:
        if port != self.port:
            return False
        if self.host.startswith("*."):
            return host.endswith(self.host.removeprefix("*"))
        return host == self.host

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def forwards(endpoints: Sequence[Endpoint]) -> dict[Endpoint, Address]:
    """A listener for each plain endpoint. `localhost` keeps its place, so that programs find it unaided."""
    loopback_of: dict[str, str] = {}
    listeners: dict[Endpoint, Address] = {}
    for endpoint in dict.fromkeys(endpoints):
        if endpoint.host.startswith("*."):
            continue
        port = endpoint.port
        if port < _FIRST_UNPRIVILEGED_PORT:
            port += _PRIVILEGED_PORT_OFFSET
        if endpoint.host in ("localhost", "127.0.0.1") and ("127.0.0.1", port) not in listeners.values():
            listeners[endpoint] = ("127.0.0.1", port)
            continue
        if endpoint.host not in loopback_of:
            high, low = divmod(len(loopback_of) + 1, 256)
            loopback_of[endpoint.host] = f"127.1.{high}.{low}"
        listeners[endpoint] = (loopback_of[endpoint.host], port)
    return listeners


def listening(endpoints: Sequence[Endpoint], channel: int, command: Sequence[str]) -> list[str]:
    addresses = " ".join(f"{host}:{port}" for host, port in (PROXY, *forwards(endpoints).values()))
    return [sys.executable, "-I", "-S", "-B", "-c", _LISTEN, str(channel), addresses, *command]
