"""Passing bytes between two connections."""

import asyncio
from typing import Any


class End(asyncio.Protocol):
    """One side of a relayed connection. What it receives goes to its peer, no faster than that takes it."""

    transport: asyncio.Transport
    peer: "End | None" = None
    ended = False
    greeting = b""  # for the peer, ahead of all that is received

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.data_received(self.greeting)

    def data_received(self, data: bytes) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.write(data)

    def eof_received(self) -> bool:
        self.ended = True
        if not self.peer or self.peer.ended or self.peer.transport.is_closing():
            return False
        self.peer.transport.write_eof()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        if self.peer:
            self.peer.transport.close()

    def pause_writing(self) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.resume_reading()
