"""Two system calls that the standard library lacks."""

import ctypes
import errno
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)
_RENAME_NOREPLACE = 1
_AT_SYMLINK_NOFOLLOW = 0x100
_AT_FDCWD = -100
_STATX_BTIME = 0x800
_STATX = struct.Struct("=I76xqI")  # stx_mask and stx_btime


def rename_new(folder: int, name: str, to_folder: int, to_name: str) -> None:
    """Rename, unless the new name exists."""
    if not _libc.renameat2(folder, os.fsencode(name), to_folder, os.fsencode(to_name), _RENAME_NOREPLACE):
        return
    code = ctypes.get_errno()
    if code != errno.EINVAL:
        raise OSError(code, os.strerror(code))
    # NFS and Windows drives lack the flag. The caller has seen that the name is free.
    os.rename(name, to_name, src_dir_fd=folder, dst_dir_fd=to_folder)


def birth_time_ns(name: str, folder: int = _AT_FDCWD) -> int | None:
    """None if the file system keeps none."""
    result = ctypes.create_string_buffer(256)
    if _libc.statx(folder, os.fsencode(name), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, result):
        return None
    mask, seconds, nanoseconds = _STATX.unpack_from(result)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else None
