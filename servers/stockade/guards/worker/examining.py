"""Reading one file to see whether it is a secret, and marking one that the agent has written itself.

The mark is an extended attribute with the hash of the content. So only someone who knows the content can make it, it
follows the file when that is moved, and it ends when anyone else changes the file.
"""

import errno
import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from stockade.guards.secret_files import Check, rule_for
from stockade.guards.secret_rules import PRIVATE_KEY, UNCHECKED

MARK = b"user.stockade.written"

_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW
_NO_FILE_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.ENAMETOOLONG)


class Secret(NamedTuple):
    rule: str
    blobs: frozenset[str] = frozenset()  # for a key: the ids that git could have given it


def mark_for(content: bytes) -> bytes:
    return b"1 " + hashlib.sha256(content).hexdigest().encode()  # the format's version comes first


def blobs_if_marked(path: str) -> frozenset[str]:
    """The ids that git could give a file, if it holds a secret just as the agent wrote it."""
    try:
        mark = os.getxattr(path, MARK, follow_symlinks=False)
        content = _read(path, os.lstat(path).st_size)
    except OSError:
        return frozenset()
    return _blob_ids(content) if mark == mark_for(content) else frozenset()


def _blob_ids(content: bytes) -> frozenset[str]:
    """Return the ids that git could give this content: by SHA-1 or SHA-256, with or without CRLF conversion."""
    objects = (b"blob %d\0%s" % (len(each), each) for each in {content, content.replace(b"\r\n", b"\n")})
    return frozenset(hashlib.new(kind, each).hexdigest() for each in objects for kind in ("sha1", "sha256"))


def _read(path: str, size: int) -> bytes:
    fd = os.open(path, _READ_FLAGS)
    try:
        return os.read(fd, size)
    finally:
        os.close(fd)


def examine(path: str, status: os.stat_result, check: Check) -> Secret | None:
    """Return the secret that the file holds, if any. A file that the agent wrote itself holds none."""
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        return None
    if status.st_size > check.most_bytes:
        return Secret(check.if_larger) if check.if_larger else None
    try:
        content = _read(path, status.st_size + 1)
    except OSError as error:
        is_unreadable_foreign_file = error.errno == errno.EACCES and status.st_uid != os.getuid()
        return None if is_unreadable_foreign_file or error.errno in _NO_FILE_ERRORS else Secret(UNCHECKED)
    if not (rule := rule_for(check, content)):
        return None
    with suppress(OSError):
        if os.getxattr(path, MARK, follow_symlinks=False) == mark_for(content):
            return None
    return Secret(rule, _blob_ids(content) if rule == PRIVATE_KEY else frozenset())


def mark_if_secret(place: str, check: Check, is_own: Callable[[bytes], bool] | None = None) -> bytes:
    """Mark a file that is waiting to land as the agent's own, if its content would otherwise hide it.

    Return the mark, or no bytes if none was set. If the file could be someone else's, `is_own` is given the mark and
    decides. Raises OSError.
    """
    try:
        status = os.lstat(place)
        is_read = stat.S_ISREG(status.st_mode) and status.st_size <= check.most_bytes
        content = _read(place, status.st_size) if is_read else b""
    except (FileNotFoundError, PermissionError):
        return b""
    if not content or not rule_for(check, content) or (is_own and not is_own(mark_for(content))):
        return b""
    mode = stat.S_IMODE(status.st_mode)
    os.chmod(place, mode | stat.S_IWUSR)  # keys are often read-only
    try:
        mark = mark_for(content)
        os.setxattr(place, MARK, mark, follow_symlinks=False)
    finally:
        os.chmod(place, mode)
    return mark
