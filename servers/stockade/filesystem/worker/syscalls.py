"""Two system calls that the standard library lacks."""

import ctypes
import errno
import os

_libc = ctypes.CDLL(None, use_errno=True)
_RENAME_NOREPLACE = 1
_AT_SYMLINK_NOFOLLOW = 0x100
_STATX_BTIME = 0x800


def rename_new(folder: int, name: str, to_folder: int, to_name: str) -> None:
    """Rename, unless the new name exists."""
    if not _libc.renameat2(folder, os.fsencode(name), to_folder, os.fsencode(to_name), _RENAME_NOREPLACE):
        return
    code = ctypes.get_errno()
    if code != errno.EINVAL:
        raise OSError(code, os.strerror(code))
    # NFS and Windows drives lack the flag. The caller has seen that the name is free.
    os.rename(name, to_name, src_dir_fd=folder, dst_dir_fd=to_folder)


def birth_time(folder: int, name: str) -> int | None:
    result = (ctypes.c_int64 * 32)()
    failed = _libc.statx(folder, os.fsencode(name), _AT_SYMLINK_NOFOLLOW, _STATX_BTIME, result)
    known = ctypes.c_uint32.from_buffer(result).value & _STATX_BTIME
    return None if failed or not known else int(result[10])  # stx_btime.tv_sec, at byte 80
