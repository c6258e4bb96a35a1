"""Renaming a folder in a layer. An overlay refuses that for a folder that was there before.

The starter hears of each rename, and makes such a folder anew from its entries. It has only the program's own rights,
so a program that changes the paths meanwhile gains nothing.
"""

import ctypes
import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6Q")  # id, process, flags, call, architecture, instruction and arguments
_RESPONSE = struct.Struct("QqiI")  # id, result, error and flags
_LET_IT_RUN = 1
_WORKING_DIRECTORY = -100
_EXCHANGE = 2

_libc = ctypes.CDLL(None, use_errno=True)


def serve(listener: int, calls: dict[int, str]) -> None:
    """`calls` has the name of each system call by its number."""
    while True:
        received = bytearray(_NOTIFICATION.size)
        with suppress(OSError):  # the caller was interrupted
            fcntl.ioctl(listener, _RECEIVE, received)
            number, process, _, call, _, _, *arguments = _NOTIFICATION.unpack(received)
            is_done = False
            with suppress(OSError, ValueError, OverflowError, RecursionError):
                is_done = _rename_folder(*_paths(process, calls[call], arguments))
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(number, 0, 0, 0 if is_done else _LET_IT_RUN))


def _paths(process: int, call: str, arguments: list[int]) -> tuple[bytes, bytes, int]:
    """The source, the target and the flags."""
    if call == "rename":
        arguments = [_WORKING_DIRECTORY, arguments[0], _WORKING_DIRECTORY, arguments[1]]
    memory = os.open(f"/proc/{process}/mem", os.O_RDONLY)
    try:
        paths = []
        for start, address in (arguments[0:2], arguments[2:4]):
            name = os.pread(memory, 4096, address).partition(b"\0")[0]
            folder = ctypes.c_int(start).value
            base = f"/proc/{process}/cwd" if folder == _WORKING_DIRECTORY else f"/proc/{process}/fd/{folder}"
            paths.append(os.path.join(base.encode(), name).rstrip(b"/"))
    finally:
        os.close(memory)
    return paths[0], paths[1], ctypes.c_uint(arguments[4]).value if call == "renameat2" else 0


def _rename(source: bytes, target: bytes, flags: int) -> int:
    """The error's number, or 0."""
    failed = _libc.renameat2(_WORKING_DIRECTORY, source, _WORKING_DIRECTORY, target, flags)
    return ctypes.get_errno() if failed else 0


def _rename_folder(source: bytes, target: bytes, flags: int) -> bool:
    """False leaves the call to the kernel, which then also gives the right error."""
    movers = [path for path in ((source, target) if flags & _EXCHANGE else (source,)) if _is_folder(path)]
    if not movers or os.stat(os.path.dirname(source)).st_dev != os.stat(os.path.dirname(target) or b"/").st_dev:
        return False
    error = _rename(source, target, flags)
    if error == errno.EXDEV:
        for path in movers:
            _make_anew(path)
        error = _rename(source, target, flags)
    return not error


def _is_folder(path: bytes) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _make_anew(folder: bytes) -> None:
    new = os.path.join(os.path.dirname(folder), b".stockade-rename-" + os.urandom(6).hex().encode())
    try:
        _move(folder, new)
    except OSError:  # such as for a mount in it
        _move(new, folder)
        raise
    os.rename(new, folder)


def _move(source: bytes, target: bytes) -> None:
    """A folder, entry by entry. The target may hold a part of it already."""
    status = os.lstat(source)
    with suppress(FileExistsError):
        os.mkdir(target, 0o700)
    try:
        os.chmod(source, 0o700)
        for name in os.listdir(source):
            inner, place = os.path.join(source, name), os.path.join(target, name)
            error = _rename(inner, place, 0)
            if error in (errno.EXDEV, errno.ENOTEMPTY, errno.EACCES) and _is_folder(inner):
                _move(inner, place)
            elif error:
                raise OSError(error, os.strerror(error))
        os.rmdir(source)
    finally:
        os.chmod(target, stat.S_IMODE(status.st_mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
