"""System calls that the standard library lacks."""

import ctypes
import errno
import os
import struct

_libc = ctypes.CDLL(None, use_errno=True)
_RENAME_NOREPLACE = 1
_RENAME_EXCHANGE = 2
_SYS_OPENAT2 = 437
_RESOLVE_NO_SYMLINKS = 4
_RESOLVE_BENEATH = 8
_OPEN_HOW = struct.Struct("QQQ")  # flags, mode and resolve
_OPEN_HOW_SIZE = ctypes.c_size_t(_OPEN_HOW.size)
_AT_FDCWD = -100


def rename_new(folder: int, name: str, to_folder: int, to_name: str) -> None:
    """Rename, unless the new name exists."""
    if not _libc.renameat2(folder, os.fsencode(name), to_folder, os.fsencode(to_name), _RENAME_NOREPLACE):
        return
    code = ctypes.get_errno()
    if code != errno.EINVAL:
        raise OSError(code, os.strerror(code))
    # NFS and Windows drives lack the flag. The caller has seen that the name is free.
    os.rename(name, to_name, src_dir_fd=folder, dst_dir_fd=to_folder)


def exchange(folder: int, name: str, other_folder: int, other_name: str) -> None:
    """Swap two entries, with no moment at which either name is missing."""
    if not _libc.renameat2(folder, os.fsencode(name), other_folder, os.fsencode(other_name), _RENAME_EXCHANGE):
        return
    code = ctypes.get_errno()
    if code != errno.EINVAL:
        raise OSError(code, os.strerror(code))
    # NFS and Windows drives lack the flag.
    spare = f"{other_name[:200]}.old"
    os.rename(name, spare, src_dir_fd=folder, dst_dir_fd=other_folder)
    os.rename(other_name, name, src_dir_fd=other_folder, dst_dir_fd=folder)
    os.rename(spare, other_name, src_dir_fd=other_folder, dst_dir_fd=other_folder)


def open_real(path: str, flags: int, mode: int = 0) -> int:
    """Open a path that passes through no symbolic link."""
    return _open(_AT_FDCWD, path, flags, mode, _RESOLVE_NO_SYMLINKS)


def open_beneath(folder: int, path: str, flags: int, mode: int = 0) -> int:
    """Open a path that passes through no symbolic link, and does not leave `folder`."""
    return _open(folder, path, flags, mode, _RESOLVE_NO_SYMLINKS | _RESOLVE_BENEATH)


def _open(folder: int, path: str, flags: int, mode: int, resolve: int) -> int:
    how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, mode, resolve)
    fd: int = _libc.syscall(_SYS_OPENAT2, folder, os.fsencode(path), how, _OPEN_HOW_SIZE)
    if fd < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), path)
    return fd


def file_system_type(path: str) -> int | None:
    """Return the magic number of the path's file system, which is the first field of `statfs`. None on failure."""
    result = (ctypes.c_ulong * 32)()
    return None if _libc.statfs(os.fsencode(path), result) else result[0] & 0xFFFFFFFF


def sync_file_system(fd: int) -> None:
    if _libc.syncfs(fd):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
