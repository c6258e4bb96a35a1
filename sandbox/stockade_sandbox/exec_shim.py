"""Runs first in a sandbox that needs more than bubblewrap gives it, and then starts the command.

Arguments: options as `name=value`, `--`, and the command, unless that comes later over the `orders` descriptor. Every
import here adds to the start-up time of each command.
"""

import _thread
import ctypes
import marshal
import os
import sys

# The command's variables arrive with this prefix. Under its real name, one such as LD_LIBRARY_PATH would have the shim
# load code from the project: before its guards are set, and in a spare sandbox before any call.
HELD_BACK = "FOR_COMMAND_"

_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_LANDLOCK_GET_VERSION = 1
_VERSION_WITH_SOCKETS = 9  # Linux 7.1
_RULE_PATH_BENEATH = 1
_MOVE_BETWEEN_FOLDERS = 1 << 13
_CONNECT_TO_OUTER_SOCKET = 1 << 16
_SIGPIPE, _SIGXFSZ = 13, 25  # importing `signal` would take a third of this script's time
_SET_CHILD_SUBREAPER = 36
_SECCOMP_CALL = {"x86_64": 317, "aarch64": 277, "riscv64": 277, "ppc64le": 358, "s390x": 348}
_SET_FILTER = 1
_WITH_LISTENER = 1 << 3
_WAIT_KILLABLE = 1 << 5  # Linux 5.19
_SQLITE_SHARED_LOCK = 510, 0x40000002  # the length and start of the byte range that SQLite locks
_PROCESS_GROUP_SIGNALS = (1, 2, 3, 10, 12, 14, 15)  # hang-up, interrupt, quit, the user's two, alarm and terminate
_SIG_IGN = 1
_POLLIN = 1
_BPF_INSTRUCTION_BYTES = 8

_libc = ctypes.CDLL(None, use_errno=True)


def has_landlock() -> bool:
    version: int = _libc.syscall(_LANDLOCK_CREATE_RULESET, None, 0, _LANDLOCK_GET_VERSION)
    return version >= _VERSION_WITH_SOCKETS


def _refuse_outer_sockets() -> None:
    """Use Landlock to forbid connections to Unix sockets that were made outside the sandbox."""
    call = _libc.syscall
    handled = (_CONNECT_TO_OUTER_SOCKET | _MOVE_BETWEEN_FOLDERS).to_bytes(8, sys.byteorder)
    ruleset = call(_LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    # Landlock forbids such moves unless a rule allows them.
    everywhere = _MOVE_BETWEEN_FOLDERS.to_bytes(8, sys.byteorder) + os.open("/", os.O_PATH).to_bytes(4, sys.byteorder)
    added = call(_LANDLOCK_ADD_RULE, ruleset, _RULE_PATH_BENEATH, everywhere, 0) == 0
    if not added or call(_LANDLOCK_RESTRICT_SELF, ruleset, 0) != 0:
        sys.exit("Landlock could not be applied, so the program was not started.")


def _send_sockets_to_monitor(fd: int, addresses: list[str], *, stay: bool) -> None:
    """Make listeners on the sandbox's loopback, and send them to the monitor over `fd`.

    A socket stays in the network namespace in which it was made, whoever uses it. With `stay`, a background process
    goes on making sockets whenever the monitor asks.
    """
    import _socket  # importing `socket` would nearly double this script's time

    channel = _socket.socket(fileno=fd)

    def send(family: int, address: tuple[str, int] | None = None) -> None:
        try:
            made = _socket.socket(family)  # it is closed when this function returns
            if address:
                made.bind(address)
                made.listen(128)
            channel.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, bytes(ctypes.c_int(made.fileno())))])
        except OSError:  # such as on a machine without IPv6
            channel.send(b".")

    for text in addresses:
        host, _, port = text.rpartition(":")
        send(_socket.AF_INET6 if ":" in host else _socket.AF_INET, (host, int(port)))
    send(_socket.AF_INET)  # one extra socket tells the monitor that the sandbox is ready
    if stay and _detach():
        try:
            while family_byte := channel.recv(1):
                send(family_byte[0])
        finally:
            os._exit(0)
    channel.close()


def _detach() -> bool:
    """Fork twice. Return True in the grandchild, which is not a child of the command, and False in the caller."""
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    if os.fork():
        os._exit(0)
    os.setsid()
    os.closerange(0, 3)
    return True


def _hold_database(path: str) -> None:
    """Hold a shared lock on a SQLite database, so that its -wal and -shm files are not deleted.

    The last connection to close deletes them, and the sandbox's mounts would then go on showing the deleted files.
    """
    import fcntl

    fcntl.lockf(os.open(path, os.O_RDONLY), fcntl.LOCK_SH, *_SQLITE_SHARED_LOCK)
    if not all(os.stat(path + ending).st_nlink for ending in ("-wal", "-shm")):
        sys.exit(f"{path} was closed just as the program started. Run it again.")


def _listen_to_renames(rules: bytes, calls: dict[int, str]) -> None:
    """Install a seccomp filter that reports each rename, and start a thread to handle the reports.

    A filter binds only the thread that installs it and its later children. The handler starts first, so it is not
    bound.
    """
    listener = -1
    is_installed = _thread.allocate_lock()
    is_installed.acquire()

    def handle_renames() -> None:
        is_installed.acquire()
        # Most programs rename nothing, so the import waits for the first rename.
        if listener >= 0 and _libc.poll((ctypes.c_int * 2)(listener, _POLLIN), 1, -1):
            from stockade_sandbox import renames

            renames.serve(listener, calls)

    _thread.start_new_thread(handle_renames, ())
    instructions = ctypes.create_string_buffer(rules)
    program = (ctypes.c_void_p * 2)(len(rules) // _BPF_INSTRUCTION_BYTES, ctypes.addressof(instructions))
    call = _SECCOMP_CALL.get(os.uname().machine, -1)
    for flags in (_WITH_LISTENER | _WAIT_KILLABLE, _WITH_LISTENER):
        if listener < 0:
            listener = _libc.syscall(call, _SET_FILTER, flags, program)
    is_installed.release()


def _run_as_child(command: list[str]) -> None:
    """Run the command, and exit with its status.

    Handling a rename needs the caller's memory, which only an ancestor may read. So this process adopts orphans too.
    """
    _libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in _PROCESS_GROUP_SIGNALS:
        _libc.signal(number, _SIG_IGN)
    child = os.posix_spawnp(command[0], command, os.environ, setsigdef=(*_PROCESS_GROUP_SIGNALS, _SIGPIPE, _SIGXFSZ))
    while True:
        ended, status = os.wait()
        if ended == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def _wait_for_command(orders: int) -> list[str]:
    """Read the command and enter its directory. A message that was cut short raises, so no partial command runs."""
    with open(orders, "rb") as file:
        command, directory = marshal.loads(file.read())
    os.chdir(directory)
    os.environ["PWD"] = directory
    return list(command)


def _exec(command: list[str]) -> None:
    """Unlike Python's `execvp`, the C library's runs a script that has no `#!` line, as a sandbox with no shim does."""
    for number in (_SIGPIPE, _SIGXFSZ):  # Python ignores these, and the command would inherit that
        _libc.signal(number, None)
    _libc.execvp(os.fsencode(command[0]), (ctypes.c_char_p * (len(command) + 1))(*map(os.fsencode, command)))
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _take_commands_environment() -> None:
    held_back = {name.removeprefix(HELD_BACK): text for name, text in os.environ.items() if name.startswith(HELD_BACK)}
    os.environ.clear()
    os.environ.update(held_back, PWD=os.getcwd())


def main() -> None:
    end = sys.argv.index("--")
    pairs = [word.partition("=")[::2] for word in sys.argv[1:end]]
    options = dict(pairs)
    command = sys.argv[end + 1 :]
    if "landlock" in options:
        _refuse_outer_sockets()
    if options["channel"]:
        _send_sockets_to_monitor(int(options["channel"]), options["listen"].split(), stay="reachable" in options)
    for name, path in pairs:
        if name == "hold":
            _hold_database(path)
    if "renames" in options:
        calls = (value.split() for name, value in pairs if name == "call")
        _listen_to_renames(bytes.fromhex(options["renames"]), {int(number): call for number, call in calls})
    _take_commands_environment()
    try:
        if not command:
            command = _wait_for_command(int(options["orders"]))
        if "renames" in options:
            _run_as_child(command)
        else:
            _exec(command)
    except OSError as error:
        print(f"failed to execute {command[0] if command else 'it'}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
