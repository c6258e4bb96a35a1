"""Passing bytes between two connections."""

import asyncio
from typing import Any


class End(asyncio.Protocol):
    """One side of a relayed connection.

    It writes what it receives to its peer, and pauses reading when the peer falls behind.
    """

    transport: asyncio.Transport
    peer: "End | None" = None
    ended = False
    greeting = b""  # sent to the peer on connecting, before any received data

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
