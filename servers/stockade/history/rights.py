"""The owner and mode of a file that takes another's place."""

import os
from contextlib import suppress


def take_over_owner(fd: int, old: os.stat_result) -> int:
    """Give a new file the owner of the one that it replaces or copies, as far as we may. Gives the mode for it."""
    with suppress(OSError):
        os.fchown(fd, old.st_uid, old.st_gid)
    mode = old.st_mode & 0o777
    return mode if os.fstat(fd).st_gid == old.st_gid else without_group_rights(mode)


def without_group_rights(mode: int) -> int:
    """The group gets no more than everyone has."""
    return mode & (~0o070 | (mode & 0o007) << 3)
