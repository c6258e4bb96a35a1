"""Extended attributes and access control lists.

A sandbox knows only one user and one group. A list that names any other can be seen there, with no ids, but it cannot
be set. Such a list is called foreign here. It lasts only as long as its inode does.
"""

import errno
import os
import stat
import struct
from contextlib import suppress

from stockade.history.rights import without_group_rights
from stockade.history.worker.entries import Attributes, State

_ACCESS = b"system.posix_acl_access"
CAPABILITY = b"security.capability"  # only root can set it, and a write removes it
_LISTS = (_ACCESS, b"system.posix_acl_default")

_HEADER = 4
_RULE = struct.Struct("<HHI")  # a tag, permissions and an id
_OWNER, _NAMED_USER, _GROUP, _NAMED_GROUP, _MASK, _OTHERS = 1, 2, 4, 8, 16, 32
_UNKNOWN_ID = 0xFFFFFFFF


def _rules(value: bytes) -> list[tuple[int, int, int]]:
    return list(_RULE.iter_unpack(value[_HEADER:]))


def _without_mode(value: bytes) -> bytes:
    """Three rules of a list only repeat the file's mode, which is recorded by itself."""
    rules = ((tag, 0 if tag in (_OWNER, _MASK, _OTHERS) else allowed, who) for tag, allowed, who in _rules(value))
    return value[:_HEADER] + b"".join(_RULE.pack(*rule) for rule in rules)


def _is_foreign(name: bytes, value: bytes) -> bool:
    return name in _LISTS and any(
        tag in (_NAMED_USER, _NAMED_GROUP) and who == _UNKNOWN_ID for tag, _, who in _rules(value)
    )


def foreign_lists(attributes: Attributes | None) -> Attributes:
    return tuple((name, value) for name, value in attributes or () if _is_foreign(name, value))


def needs_its_inode(state: State) -> bool:
    """Whether a copy would lack its owner, its group, a list or a capability."""
    own = state.attributes
    return state.is_foreign or bool(own and (foreign_lists(own) or CAPABILITY in dict(own)))


def read_in(folder: int, name: str) -> Attributes | None:
    """None if the entry has gone, or may not be read."""
    with suppress(FileNotFoundError, PermissionError):
        return read(f"/proc/self/fd/{folder}/{name}")
    return None


def read(file: int | str) -> Attributes:
    """The user's own, the lists and a capability. The system sets all others itself."""
    is_open = isinstance(file, int)
    try:
        names = os.listxattr(file, follow_symlinks=is_open)
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return ()
        raise
    found = []
    for name in sorted(map(os.fsencode, names)):
        if name == CAPABILITY:  # a sandbox cannot always read its value
            found.append((name, b""))
        elif name in _LISTS or (name.startswith(b"user.") and not name.startswith(b"user.overlay.")):
            value = os.getxattr(file, name, follow_symlinks=is_open)
            found.append((name, _without_mode(value) if name == _ACCESS else value))
    return tuple(found)


def give(fd: int, wanted: Attributes | None, mode: int) -> None:
    """Just those attributes, as far as they can be set, and then the mode. With None, those that it has stay."""
    if wanted is not None and (present := read(fd)) != wanted:
        for name in dict(present).keys() - dict(wanted).keys() - {CAPABILITY}:
            os.removexattr(fd, name)
        for name, value in reversed(wanted):  # a list takes away the right to set the others
            if (name, value) not in present and not _has_set(fd, name, value) and name == _ACCESS:
                with suppress(OSError):  # one that it has inherited
                    os.removexattr(fd, name)
                # With a list, the mode's group bits are the most that any named user gets, not what the group gets.
                own = next(allowed for tag, allowed, _ in _rules(value) if tag == _GROUP)
                mode &= ~0o070 | own << 3
    if stat.S_IMODE(os.fstat(fd).st_mode) != mode:  # for a foreign group, any chmod drops the setgid bit
        os.fchmod(fd, mode)


def _has_set(fd: int, name: bytes, value: bytes) -> bool:
    try:
        os.setxattr(fd, name, value)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EPERM):
            return False
        raise
    return True


def mode_for_copy(fd: int, state: State) -> int:
    """Our own group, in place of a foreign one, gets no more than everyone has."""
    if state.is_foreign and os.fstat(fd).st_gid == os.getegid():
        return without_group_rights(state.mode)
    return state.mode
