"""The owner and mode of a file that takes another's place."""

import os
import stat
from contextlib import suppress


def take_over_owner(fd: int, old: os.stat_result) -> int:
    """Give a new file the owner and group of the file that it replaces or copies, as far as we may.

    Return the mode that the new file should get. If the group could not be kept, the new group gains no access.
    """
    with suppress(OSError):
        os.fchown(fd, old.st_uid, old.st_gid)
    mode = old.st_mode & 0o777
    return mode if os.fstat(fd).st_gid == old.st_gid else without_group_rights(mode)


def without_group_rights(mode: int) -> int:
    """Return the mode without those permissions of the group that other users lack."""
    others_as_group = (mode & stat.S_IRWXO) << 3
    return mode & (~stat.S_IRWXG | others_as_group)
