"""Granted endpoints, and where each appears inside a sandbox, which has only a loopback of its own."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass

Address = tuple[str, int]

LOCALHOST = ("127.0.0.1", "::1")
PROXY: Address = ("127.0.0.2", 3128)
PROXY_URL = f"http://{PROXY[0]}:{PROXY[1]}"
PUBLIC = "public"  # in place of a host: every public address
ANY_PORT = 0
_FIRST_UNPRIVILEGED_PORT = 1024
_PRIVILEGED_PORT_OFFSET = 20_000  # a sandbox cannot listen on a privileged port

# Python calls these global, but they lead into a site, or carry an IPv4 address that could be any.
_NOT_QUITE_GLOBAL = tuple(
    map(ipaddress.ip_network, ("::/96", "::ffff:0:0:0/96", "64:ff9b:1::/48", "2002::/16", "fec0::/10"))
)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Unreachable(Exception):
    pass


@dataclass(frozen=True)
class Endpoint:
    host: str  # a name in lower case, an address, `*.domain` or PUBLIC
    port: int
    private: bool = False  # whether the name may resolve to an address that is not public

    def covers(self, host: str, port: int) -> bool:
        if self.port not in (port, ANY_PORT):
            return False
        if self.host == PUBLIC:
            return not is_loopback(host)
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


def is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if address in _NAT64:  # where there is only IPv6, every IPv4 host has such an address
        address = ipaddress.IPv4Address(address.packed[-4:])
    return address.is_global and not address.is_multicast and not any(address in net for net in _NOT_QUITE_GLOBAL)


def forwards(endpoints: Sequence[Endpoint]) -> dict[Endpoint, Address]:
    """Return the address inside the sandbox of each endpoint that is not a wildcard.

    `localhost` stays at 127.0.0.1, so that programs find it without configuration.
    """
    loopback_of: dict[str, str] = {}
    listeners: dict[Endpoint, Address] = {}
    for endpoint in dict.fromkeys(endpoints):
        if endpoint.host.startswith("*.") or endpoint.host == PUBLIC:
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


def is_loopback(host: str) -> bool:
    address = as_address(host)
    if address:
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def listeners(endpoints: Sequence[Endpoint], shared_ports: Sequence[int]) -> dict[Address, Endpoint | int | None]:
    """Return the addresses to listen on in a new sandbox.

    Each leads to an endpoint, a shared port, or the proxy (None).
    """
    found: dict[Address, Endpoint | int | None] = {(host, port): port for port in shared_ports for host in LOCALHOST}
    if endpoints:
        found[PROXY] = None
    for endpoint, (host, port) in forwards(endpoints).items():
        hosts = LOCALHOST if host in LOCALHOST else (host,)
        for each in hosts:
            found[each, port] = endpoint
    return found
