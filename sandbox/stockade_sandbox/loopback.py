"""Lets the monitor listen and connect on a sandbox's loopback, through sockets that the exec shim makes inside."""

import asyncio
import os
import socket
from collections import deque
from contextlib import suppress

from stockade_sandbox.network import LOCALHOST, Address, Endpoint, Unreachable, as_address


def _tcp_socket(fds: list[int]) -> socket.socket | None:
    """Return the first descriptor if it is a TCP socket, and close all else.

    A program may have taken over the exec shim, and sent any descriptors.
    """
    for extra in fds[1:]:
        os.close(extra)
    if not fds:
        return None
    try:
        received = socket.socket(fileno=fds[0])
    except OSError:
        os.close(fds[0])
        return None
    if received.family not in (socket.AF_INET, socket.AF_INET6) or received.type != socket.SOCK_STREAM:
        received.close()
        return None
    received.setblocking(False)
    received.set_inheritable(False)
    return received


class Loopback:
    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channel = channel
        self._waiting: deque[asyncio.Future[socket.socket | None]] = deque()  # the sockets arrive in this order

    async def receive(self) -> socket.socket | None:
        """Return the next socket that the exec shim sends. None if it could not make one, or is gone."""
        if self._channel.fileno() < 0:
            return None
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        self._waiting.append(future)
        loop.add_reader(self._channel.fileno(), self._deliver_next_socket)
        received: socket.socket | None = await future
        return received

    def _deliver_next_socket(self) -> None:
        fds: list[int] = []
        with suppress(OSError):
            _, fds, _, _ = socket.recv_fds(self._channel, 1, 1)
        received = _tcp_socket(fds)
        future = self._waiting.popleft()
        if not self._waiting:
            future.get_loop().remove_reader(self._channel.fileno())
        if not future.cancelled():
            future.set_result(received)
        elif received:
            received.close()

    async def _new_socket(self, host: str) -> socket.socket:
        self._channel.send(bytes([socket.AF_INET6 if ":" in host else socket.AF_INET]))
        if made := await self.receive():
            return made
        raise ConnectionError

    async def bound(self, address: Address) -> socket.socket:
        listener = await self._new_socket(address[0])
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        except OSError:
            listener.close()
            raise
        return listener

    async def connect(self, host: str, port: int, protocol: asyncio.Protocol) -> None:
        loop = asyncio.get_running_loop()
        literal = as_address(host)
        addresses = (str(literal),) if literal else LOCALHOST
        for address in addresses:
            with suppress(OSError), await self._new_socket(address) as inside:
                await loop.sock_connect(inside, (address, port))
                await loop.create_connection(lambda: protocol, sock=inside.dup())
                return
        raise Unreachable(f"{Endpoint(host, port)}: nothing listens there")

    def close(self) -> None:
        if self._waiting:
            self._waiting[0].get_loop().remove_reader(self._channel.fileno())
        while self._waiting:
            if not (future := self._waiting.popleft()).cancelled():
                future.set_result(None)
        self._channel.close()
