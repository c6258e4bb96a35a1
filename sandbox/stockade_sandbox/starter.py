"""Runs first in a sandbox that needs more than bubblewrap gives it, and then becomes the command.

Arguments: the channel to the monitor, the features, the addresses to listen on, and the command.
"""

import ctypes
import os
import sys

_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_ASK_FOR_VERSION = 1
_VERSION_WITH_SOCKETS = 9  # Linux 7.1
_RULE_PATH_BENEATH = 1
_MOVE_BETWEEN_FOLDERS = 1 << 13
_CONNECT_TO_OUTER_SOCKET = 1 << 16
_SIGPIPE, _SIGXFSZ = 13, 25  # importing `signal` would take a third of this script's time

_libc = ctypes.CDLL(None)


def has_landlock() -> bool:
    version: int = _libc.syscall(_LANDLOCK_CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    return version >= _VERSION_WITH_SOCKETS


def _refuse_outer_sockets() -> None:
    call = _libc.syscall
    handled = (_CONNECT_TO_OUTER_SOCKET | _MOVE_BETWEEN_FOLDERS).to_bytes(8, sys.byteorder)
    ruleset = call(_LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    # Landlock forbids such moves unless a rule allows them.
    everywhere = _MOVE_BETWEEN_FOLDERS.to_bytes(8, sys.byteorder) + os.open("/", os.O_PATH).to_bytes(4, sys.byteorder)
    added = call(_LANDLOCK_ADD_RULE, ruleset, _RULE_PATH_BENEATH, everywhere, 0) == 0
    if not added or call(_LANDLOCK_RESTRICT_SELF, ruleset, 0) != 0:
        sys.exit("Landlock could not be applied, so the program was not started.")


def _hand_out_sockets(fd: int, addresses: list[str], *, stay: bool) -> None:
    """A socket belongs to the network in which it was made, whoever uses it."""
    import socket

    def send(family: int, address: tuple[str, int] | None = None) -> None:
        try:
            with socket.socket(family) as made:
                if address:
                    made.bind(address)
                    made.listen(128)
                socket.send_fds(channel, [b"."], [made.fileno()])
        except OSError:  # such as on a machine without IPv6
            channel.send(b".")

    with socket.socket(fileno=fd) as channel:
        for text in addresses:
            host, _, port = text.rpartition(":")
            send(socket.AF_INET6 if ":" in host else socket.AF_INET, (host, int(port)))
        send(socket.AF_INET)  # one more says that the sandbox is complete
        if stay and _detach():
            try:
                while asked := channel.recv(1):
                    send(asked[0])
            finally:
                os._exit(0)


def _detach() -> bool:
    """True in a new process that is no child of the command."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    if os.fork():
        os._exit(0)
    os.setsid()
    os.closerange(0, 3)
    return True


def main() -> None:
    channel, features, addresses, *command = sys.argv[1:]
    if "landlock" in features:
        _refuse_outer_sockets()
    if channel:
        _hand_out_sockets(int(channel), addresses.split(), stay="reachable" in features)
    for number in (_SIGPIPE, _SIGXFSZ):  # Python ignores these, and the command would inherit that
        _libc.signal(number, None)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"failed to execute {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main()
