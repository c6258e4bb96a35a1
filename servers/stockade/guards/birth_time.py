"""When a file was made, which the standard library cannot tell on Linux."""

import ctypes
import os
import struct

_libc = ctypes.CDLL(None)
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI")  # stx_mask and stx_btime


def birth_time_ns(name: str, folder: int = _AT_FDCWD) -> int | None:
    """Return when the file was created. None if the call fails, or the file system does not record that."""
    result = ctypes.create_string_buffer(256)
    if _libc.statx(folder, os.fsencode(name), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, result):
        return None
    mask, seconds, nanoseconds = _STATX.unpack_from(result)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
