"""A copy of each audit line for the system log. The `syslog` module would not tell us that nobody listens."""

import os
import socket
from functools import cache

SOCKET = "/dev/log"
_AUTHPRIV_INFO = 86


@cache
def _sender() -> socket.socket:
    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    sender.settimeout(2)
    return sender


def connect() -> None:
    """Connect anew each time, since the daemon may have restarted. Raises `OSError`."""
    _sender().connect(SOCKET)


def send(line: bytes) -> None:
    connect()
    _sender().send(b"<%d>stockade[%d]: %b" % (_AUTHPRIV_INFO, os.getpid(), line))
