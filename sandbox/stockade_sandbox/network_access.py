"""What one sandbox may reach, and what it was refused. The relay acts on this, where a sandbox has one."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence

from stockade_sandbox.network import PUBLIC, Endpoint, Unreachable

PortConnector = Callable[[int, asyncio.Protocol], Awaitable[None]]  # to a port of another sandbox

_UNGRANTED = re.compile(r"(\S+) is not granted")


class NetworkAccess:
    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.endpoints = list(endpoints)
        self.proxies: dict[tuple[str, int], str] = {}  # by host and port, in place of the environment's
        self.trouble: dict[str, None] = {}  # what failed and why, in order

    def grant(self, endpoint: Endpoint, proxy: str) -> None:
        """Let a running sandbox reach one more endpoint over HTTP. `proxy` is the outer one's URL, or nothing."""
        if endpoint not in self.endpoints:
            self.endpoints.append(endpoint)
        self.proxies[endpoint.host, endpoint.port] = proxy

    def grant_for(self, host: str, port: int) -> Endpoint:
        """Return the endpoint that covers this host and port, preferring any other to `public`. Raises Unreachable."""
        for endpoint in sorted(self.endpoints, key=lambda each: each.host == PUBLIC):
            if endpoint.covers(host, port):
                return endpoint
        raise Unreachable(f"{Endpoint(host, port)} is not granted")


def ungranted(trouble: Iterable[str]) -> tuple[str, ...]:
    """Return the endpoints in a relay's errors that were refused only for lack of a grant."""
    return tuple(found[1] for line in trouble if (found := _UNGRANTED.fullmatch(line)))
