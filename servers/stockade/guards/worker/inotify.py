"""Watching folders, and reading their events from the queue that the monitor has made."""

import ctypes
import fcntl
import os
import struct
import termios
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

_DELETE_SELF = 0x400
_MOVE_SELF = 0x800
_UNMOUNT = 0x2000

MODIFIED = 0x2 | 0x8  # also when a file is closed, since a write through a mapping sends nothing else
ATTRIBUTES = 0x4
LEFT = 0x40 | 0x200  # moved away, or deleted
ARRIVED = 0x80 | 0x100  # moved here, or made
WATCH_ENDED = 0x8000
FOLDER_GONE = _DELETE_SELF | _MOVE_SELF | _UNMOUNT | WATCH_ENDED  # about the watched folder itself
OVERFLOW = 0x4000
IS_FOLDER = 0x40000000

_ONLY_A_REAL_FOLDER = 0x01000000 | 0x02000000
_NOT_OF_DELETED_FILES = 0x04000000
_WATCH_MASK = (
    MODIFIED | ATTRIBUTES | LEFT | ARRIVED | _DELETE_SELF | _MOVE_SELF | _ONLY_A_REAL_FOLDER | _NOT_OF_DELETED_FILES
)
_HEADER = struct.Struct("iIII")  # the watch, the mask, a cookie and the name's length

_libc = ctypes.CDLL(None)


class Event(NamedTuple):
    watch: int
    mask: int
    name: str
    cookie: int  # the same for both halves of a rename


def add_watch(queue: int, folder: str) -> int | None:
    watch: int = _libc.inotify_add_watch(queue, os.fsencode(folder), _WATCH_MASK)
    return watch if watch >= 0 else None


def remove_watch(queue: int, watch: int) -> None:
    _libc.inotify_rm_watch(queue, watch)


def take_events(queue: int) -> Iterator[Event]:
    """Yield the events that are queued now. Later ones are left, so a busy writer cannot keep this from returning."""
    (queued_bytes,) = struct.unpack("i", fcntl.ioctl(queue, termios.FIONREAD, bytes(4)))
    data = b""
    with suppress(BlockingIOError):
        data = os.read(queue, queued_bytes) if queued_bytes else b""
    start = 0
    while start < len(data):
        watch, mask, cookie, length = _HEADER.unpack_from(data, start)
        start += _HEADER.size + length
        yield Event(watch, mask, os.fsdecode(data[start - length : start].rstrip(b"\0")), cookie)
