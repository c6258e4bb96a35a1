"""The inotify queue of changes to folders.

The monitor makes it and checks whether it is empty. The watcher reads it.
"""

import ctypes
import fcntl
import os
import termios

_libc = ctypes.CDLL(None)


def make_queue() -> int | None:
    """Return a new inotify descriptor, or None if this user has as many as the kernel allows."""
    fd: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    return fd if fd >= 0 else None


def is_empty(queue: int) -> bool:
    return fcntl.ioctl(queue, termios.FIONREAD, bytes(4)) == bytes(4)
