"""A sandbox's own network, from outside: through the sockets that its exec shim makes there."""

import asyncio
import os
import socket
from collections import deque
from contextlib import suppress

from stockade_sandbox.network import LOCALHOST, Address, Endpoint, Unreachable, as_address


def _tcp_socket(fds: list[int]) -> socket.socket | None:
    """A program may have taken the exec shim over, and sent anything."""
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
        self._waiting: deque[asyncio.Future[socket.socket | None]] = deque()  # answers come in order

    async def receive(self) -> socket.socket | None:
        """The exec shim's next answer. None if it has no socket to give, or is gone."""
        if self._channel.fileno() < 0:
            return None
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._waiting.append(answer)
        loop.add_reader(self._channel.fileno(), self._answer_one)
        received: socket.socket | None = await answer
        return received

    def _answer_one(self) -> None:
        fds: list[int] = []
        with suppress(OSError):
            _, fds, _, _ = socket.recv_fds(self._channel, 1, 1)
        received = _tcp_socket(fds)
        answer = self._waiting.popleft()
        if not self._waiting:
            answer.get_loop().remove_reader(self._channel.fileno())
        if not answer.cancelled():
            answer.set_result(received)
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
        for address in [str(literal)] if (literal := as_address(host)) else LOCALHOST:
            with suppress(OSError), await self._new_socket(address) as inside:
                await loop.sock_connect(inside, (address, port))
                await loop.create_connection(lambda: protocol, sock=inside.dup())
                return
        raise Unreachable(f"{Endpoint(host, port)}: nothing listens there")

    def close(self) -> None:
        if self._waiting:
            self._waiting[0].get_loop().remove_reader(self._channel.fileno())
        while self._waiting:
            if not (answer := self._waiting.popleft()).cancelled():
                answer.set_result(None)
        self._channel.close()
