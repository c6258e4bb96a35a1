"""Descriptors of processes and of files in memory.

The standard library has these calls only if Python was built on a recent system, and conda-forge's and uv's are not.
"""

import ctypes
import fcntl
import os

P_PIDFD = 3  # for `os.waitid`

_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_GROW = 4
_F_SEAL_WRITE = 8

_libc = ctypes.CDLL(None, use_errno=True)


def checked(result: int) -> int:
    """Raise if a call of the C library has failed."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def memory_file(data: bytes = b"") -> int:
    """A file without a name, positioned at its start."""
    fd = checked(_libc.memfd_create(b"stockade", _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    os.pwrite(fd, data, 0)
    return fd


def seal(fd: int) -> None:
    """Prevent any further write to this memory file, and any growth."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_GROW | _F_SEAL_WRITE)


def open_process(pid: int) -> int:
    """Return a pidfd.

    Unlike a process id, it is never reused for another process. It is readable once the process has ended.
    """
    return checked(_libc.syscall(_SYS_PIDFD_OPEN, pid, 0))


def signal_process(fd: int, number: int) -> None:
    checked(_libc.syscall(_SYS_PIDFD_SEND_SIGNAL, fd, number, None, 0))
