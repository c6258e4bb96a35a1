"""Renames a folder in a layer. An overlay refuses to rename a folder that exists in a lower layer.

The exec shim is notified of each rename, and handles that case as `mv` would: it hard-links the files into a new
folder, gives the new folder the target name, and removes the old one. It has only the program's own rights, so a
program that changes the paths meanwhile gains nothing.
"""

import ctypes
import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress
from functools import cache
from pathlib import PurePath

from stockade_sandbox import mount_table

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6Q")  # id, process, flags, call, architecture, instruction and arguments
_RESPONSE = struct.Struct("QqiI")  # id, result, error and flags
_FLAG_CONTINUE = 1
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
_DRAFT_PREFIX = b".stockade-transit-"  # a folder with this prefix never lands, so half a copy cannot

_libc = ctypes.CDLL(None, use_errno=True)


def serve(listener: int, calls: dict[int, str]) -> None:
    """Handle the seccomp notifications on `listener` forever.

    `calls` has the name of each system call by its number.
    """
    while True:
        received = bytearray(_NOTIFICATION.size)
        with suppress(OSError):  # the caller was interrupted
            fcntl.ioctl(listener, _RECEIVE, received)
            notification_id, process, _, call, _, _, *arguments = _NOTIFICATION.unpack(received)
            error = None
            with suppress(OSError, ValueError, OverflowError, RecursionError):
                error = _rename_folder(*_read_rename_arguments(process, calls[call], arguments))
            if error is None:
                response = _RESPONSE.pack(notification_id, 0, 0, _FLAG_CONTINUE)
            else:
                response = _RESPONSE.pack(notification_id, 0, -error, 0)
            fcntl.ioctl(listener, _SEND, response)


def _read_rename_arguments(process: int, call: str, arguments: list[int]) -> tuple[bytes, bytes, int]:
    """Return the source, the target and the flags of a rename. The paths are read from the calling process's memory."""
    if call == "rename":
        arguments = [_AT_FDCWD, arguments[0], _AT_FDCWD, arguments[1]]
    memory = os.open(f"/proc/{process}/mem", os.O_RDONLY)
    try:
        paths = []
        for start, address in (arguments[0:2], arguments[2:4]):
            name = os.pread(memory, 4096, address).partition(b"\0")[0]
            folder = ctypes.c_int(start).value
            base = f"/proc/{process}/cwd" if folder == _AT_FDCWD else f"/proc/{process}/fd/{folder}"
            paths.append(os.path.join(base.encode(), name).rstrip(b"/"))
    finally:
        os.close(memory)
    source, target = paths
    flags = ctypes.c_uint(arguments[4]).value if call == "renameat2" else 0
    return source, target, flags


def _rename(source: bytes, target: bytes, flags: int) -> int:
    """Call renameat2. Return the errno, or 0 on success."""
    failed = _libc.renameat2(_AT_FDCWD, source, _AT_FDCWD, target, flags)
    return ctypes.get_errno() if failed else 0


def _rename_folder(source: bytes, target: bytes, flags: int) -> int | None:
    """Rename a folder, and return the errno or 0. Return None to let the kernel run the original call."""
    status = os.lstat(source)
    folder = os.path.dirname(target) or b"/"
    if flags & _RENAME_EXCHANGE or not stat.S_ISDIR(status.st_mode) or status.st_dev != os.stat(folder).st_dev:
        return None
    # A mount inside the folder would not land under the new name.
    if os.fsdecode(os.path.realpath(source)) in _folders_above_mounts():
        return errno.EBUSY
    error = _rename(source, target, flags)
    if error != errno.EXDEV:
        return None if error else 0
    draft = os.path.join(folder, _DRAFT_PREFIX + os.urandom(8).hex().encode())
    try:
        _link_tree(source, draft, status.st_dev)
        error = _rename(draft, target, flags)
    finally:
        if os.path.lexists(draft):
            _remove_tree(draft)
    if not error:
        _remove_tree(source)
    return error


@cache
def _folders_above_mounts() -> set[str]:
    return {str(folder) for mount in mount_table.read() for folder in PurePath(mount.path).parents}


def _link_tree(source: bytes, target: bytes, device: int) -> None:
    status = os.lstat(source)
    if status.st_dev != device:
        raise OSError(errno.EXDEV, "a mount lies in it")
    os.mkdir(target, 0o700)
    for entry in list(os.scandir(source)):
        if entry.is_dir(follow_symlinks=False):
            _link_tree(entry.path, os.path.join(target, entry.name), device)
        else:
            os.link(entry.path, os.path.join(target, entry.name), follow_symlinks=False)
    os.chmod(target, stat.S_IMODE(status.st_mode))
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _remove_tree(folder: bytes) -> None:
    os.chmod(folder, 0o700)
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _remove_tree(entry.path)
        else:
            os.unlink(entry.path)
    os.rmdir(folder)
