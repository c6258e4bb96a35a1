"""Extended attributes and access control lists (ACLs).

A sandbox knows only one user and one group. An ACL that names any other can be read there, without its ids, but it
cannot be set. Such an ACL is called foreign here. It cannot be copied, so it lasts only as long as its inode does.
"""

import errno
import os
import stat
import struct
from contextlib import suppress

from stockade.history.rights import without_group_rights
from stockade.history.worker.entries import Attributes, State

_ACCESS_ACL = b"system.posix_acl_access"
CAPABILITY = b"security.capability"  # only root can set it, and a write removes it
_ACL_NAMES = (_ACCESS_ACL, b"system.posix_acl_default")

_HEADER_BYTES = 4
_RULE = struct.Struct("<HHI")  # a tag, permissions and an id
_OWNER, _NAMED_USER, _GROUP, _NAMED_GROUP, _MASK, _OTHERS = 1, 2, 4, 8, 16, 32
_UNKNOWN_ID = 0xFFFFFFFF


def _rules(value: bytes) -> list[tuple[int, int, int]]:
    return list(_RULE.iter_unpack(value[_HEADER_BYTES:]))


def _without_mode(value: bytes) -> bytes:
    """Clear the permissions of the three rules of an ACL that only repeat the file's mode, which is recorded
    separately.
    """
    rules = ((tag, 0 if tag in (_OWNER, _MASK, _OTHERS) else allowed, who) for tag, allowed, who in _rules(value))
    return value[:_HEADER_BYTES] + b"".join(_RULE.pack(*rule) for rule in rules)


def _is_foreign(name: bytes, value: bytes) -> bool:
    return name in _ACL_NAMES and any(
        tag in (_NAMED_USER, _NAMED_GROUP) and who == _UNKNOWN_ID for tag, _, who in _rules(value)
    )


def foreign_acls(attributes: Attributes | None) -> Attributes:
    return tuple((name, value) for name, value in attributes or () if _is_foreign(name, value))


def needs_its_inode(state: State) -> bool:
    """Return whether a copy of the file would lack its owner, its group, an ACL or a capability."""
    attributes = state.attributes
    return state.is_foreign or bool(attributes and (foreign_acls(attributes) or CAPABILITY in dict(attributes)))


def read_in(folder: int, name: str) -> Attributes | None:
    """Return the attributes of an entry in an open folder, or None if the entry has gone or may not be read."""
    with suppress(FileNotFoundError, PermissionError):
        return read(f"/proc/self/fd/{folder}/{name}")
    return None


def read(file: int | str) -> Attributes:
    """Return a file's `user.` attributes, its ACLs and its capability. The system sets all other attributes itself."""
    is_open = isinstance(file, int)
    try:
        names = os.listxattr(file, follow_symlinks=is_open)
    except OSError as error:
        if error.errno == errno.ENOTSUP:
            return ()
        raise
    if not names:
        return ()
    found = []
    for name in sorted(map(os.fsencode, names)):
        if name == CAPABILITY:  # a sandbox cannot always read its value
            found.append((name, b""))
        elif name in _ACL_NAMES or (name.startswith(b"user.") and not name.startswith(b"user.overlay.")):
            value = os.getxattr(file, name, follow_symlinks=is_open)
            found.append((name, _without_mode(value) if name == _ACCESS_ACL else value))
    return tuple(found)


def apply(fd: int, wanted: Attributes | None, mode: int) -> None:
    """Give the file exactly the wanted attributes, as far as they can be set, and then the mode.

    If `wanted` is None, the file keeps the attributes that it has.
    """
    if wanted is not None and (present := read(fd)) != wanted:
        for name in dict(present).keys() - dict(wanted).keys() - {CAPABILITY}:
            os.removexattr(fd, name)
        for name, value in reversed(wanted):  # the ACL comes last, since it can take away the right to set the others
            if (name, value) in present:
                continue
            was_set = _try_to_set(fd, name, value)
            if not was_set and name == _ACCESS_ACL:
                with suppress(OSError):  # remove an ACL that the file has inherited
                    os.removexattr(fd, name)
                # With an ACL, the mode's group bits are the most that any named user gets. Without it they would all go
                # to the group, so cut them down to what the ACL gave the group.
                group_rights = next(allowed for tag, allowed, _ in _rules(value) if tag == _GROUP)
                mode &= ~0o070 | group_rights << 3
    if stat.S_IMODE(os.fstat(fd).st_mode) != mode:  # for a foreign group, any chmod drops the setgid bit
        os.fchmod(fd, mode)


def _try_to_set(fd: int, name: bytes, value: bytes) -> bool:
    """Set an attribute. Return False if the sandbox or the file system does not allow it."""
    try:
        os.setxattr(fd, name, value)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EPERM):
            return False
        raise
    return True


def mode_for_copy(fd: int, state: State) -> int:
    """Return the mode for a copy. If our group has replaced a foreign one, it gets no more access than other users."""
    if state.is_foreign and os.fstat(fd).st_gid == os.getegid():
        return without_group_rights(state.mode)
    return state.mode
