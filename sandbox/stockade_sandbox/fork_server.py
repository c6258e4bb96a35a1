"""The fork server: a Python that has imported the workers, and forks each into the sandbox that was made for it.

It has a sandbox of its own, with no files but the system's and ours. A request holds a module's name and descriptors,
so no path, secret or call ever passes through its memory. `forked.py` is the monitor's side.
"""

import atexit
import fcntl
import gc
import marshal
import os
import resource
import signal
import socket
import struct
import sys
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from stockade_sandbox import joining
from stockade_sandbox.descriptors import open_process

READY = b"ready"
MAX_DESCRIPTORS = 250  # the kernel passes at most 253 in one message

_CREDENTIALS = struct.Struct("iII")  # a process id, a user and a group
_MAX_MESSAGE_BYTES = 1 << 16


class Request(NamedTuple):
    """The descriptors that come with it are those for `numbers`, the placeholder's socket and the monitor's."""

    module: str
    numbers: tuple[int, ...] = ()  # under which the worker gets its descriptors; with none, the module is only imported
    seccomp_rules: bytes = b""


def socket_with_senders() -> tuple[socket.socket, socket.socket]:
    """Return a pair of sockets. The first learns from the kernel which process has sent each message."""
    first, second = socket.socketpair(type=socket.SOCK_SEQPACKET)
    first.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    return first, second


def sender_of(channel: socket.socket, message: bytes) -> int | None:
    """Receive one message. Return its sender's process id, or None if it is not the expected `message`."""
    with suppress(BlockingIOError, ConnectionError, TimeoutError):
        received, extras, _, _ = channel.recvmsg(_MAX_MESSAGE_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
        if received == message:
            return int(_CREDENTIALS.unpack(extras[0][2])[0])
    return None


def _echo_from(placeholder: socket.socket) -> int | None:
    with suppress(ConnectionError):
        placeholder.send(READY)
    return sender_of(placeholder, READY)


def _enter_sandbox(placeholder: socket.socket) -> None:
    """Wait until the placeholder runs, and enter its namespaces. Exit if it has ended, since bubblewrap says why."""
    if not (pid := _echo_from(placeholder)):
        sys.exit()
    pidfd = open_process(pid)
    if _echo_from(placeholder) != pid:  # if it has ended meanwhile, the id could be another process's
        sys.exit()
    joining.enter(pidfd)
    os.close(pidfd)


def _go_on_in_grandchild() -> None:
    """Fork twice, so that the worker is among the sandbox's processes, as a child of its first one."""
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    if os.fork():
        os._exit(0)


def _renumber(received: list[int], numbers: tuple[int, ...]) -> list[int]:
    """Give the first descriptors those numbers, and return the new numbers of the others."""
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(out_of_the_way, numbers, strict=False):
        os.dup2(fd, number, inheritable=number <= 2)
        os.close(fd)
    return out_of_the_way[len(numbers) :]


def _become_worker(request: Request, received: list[int]) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    placeholder, monitor = (socket.socket(fileno=fd) for fd in _renumber(received, request.numbers))
    try:
        _enter_sandbox(placeholder)
        _go_on_in_grandchild()
        os.setsid()
        joining.set_name("-".join(request.module.split(".")[:2]))
        joining.become_like_placeholder(request.seccomp_rules)
    except OSError as error:
        sys.exit(f"a worker could not enter it: {error}")
    placeholder.detach()  # it stays open, and the sandbox lasts, for as long as the worker does
    with monitor:
        monitor.send(READY)


def _serve(requests: socket.socket) -> str:
    """Fork for each request. This returns only in a worker, and gives the name of its module."""
    while True:
        message, received, _, _ = socket.recv_fds(requests, _MAX_MESSAGE_BYTES, MAX_DESCRIPTORS)
        if not message:
            sys.exit()
        request = Request(*marshal.loads(message))
        with suppress(Exception):  # the worker tries again, and the monitor reads its error
            import_module(request.module)
        gc.freeze()  # a collection in a worker would otherwise copy the pages that it shares
        with suppress(OSError):  # the monitor finds that the worker has died
            if request.numbers and not os.fork():
                requests.detach()
                _become_worker(request, received)
                return request.module
        for fd in received:
            os.close(fd)


def main() -> None:
    """Serve the socket that is this process's standard input, output and error."""
    own = open_process(os.getpid())
    joining.enter(own, joining.NAMESPACES["uts"])  # changes nothing, but raises where no namespace can be entered
    os.close(own)
    joining.set_name("stockade-forks")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a worker's descriptor can have any number
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    atexit.register(os._exit, 0)  # the last handler; taking the modules apart would copy every shared page
    gc.disable()
    requests = socket.socket(fileno=0)
    requests.send(READY)
    module = _serve(requests)
    gc.enable()
    import_module(module).main()
