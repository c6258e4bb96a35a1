"""A loopback listener that counts who reaches it."""

import socketserver
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Self

OK = b"HTTP/1.0 200 OK\r\n\r\nreached"


class _Handler(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        assert isinstance(self.server, Listener)
        self.server.reached += 1
        if self.server.on_connection:
            self.server.on_connection()
        self.request.settimeout(0.2)
        with suppress(OSError):
            self.request.recv(1 << 16)
        with suppress(OSError):
            self.request.sendall(self.server.reply)


class Listener(socketserver.TCPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.reached, self.reply = self.socket.getsockname()[1], 0, OK
        self.on_connection: Callable[[], None] | None = None

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
