"""What is mounted where, as this process sees it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

PATH = Path("/proc/self/mountinfo")


class Mount(NamedTuple):
    number: int
    parent: int  # the number of the mount that it lies on
    path: str
    kind: str  # of its file system, such as ext4
    is_read_only: bool


def _unescaped(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda found: bytes([int(found[1], 8)]), field))


def read() -> list[Mount]:
    mounts = []
    for line in PATH.read_bytes().split(b"\n")[:-1]:
        number, parent, _, _, path, options, *rest = line.split(b" ")
        kind = rest[rest.index(b"-") + 1].decode()
        mounts.append(Mount(int(number), int(parent), _unescaped(path), kind, options.startswith(b"ro")))
    return mounts


def mount_of(mounts: list[Mount], path: str) -> Mount | None:
    """Return the mount that the path is on.

    The kernel is asked, since the table also lists mounts that others cover.
    """
    try:
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        number = int(Path(f"/proc/self/fdinfo/{fd}").read_text().partition("mnt_id:")[2].split()[0])
    finally:
        os.close(fd)
    return next((mount for mount in mounts if mount.number == number), None)


def mounts_below(mounts: list[Mount], folder: str) -> list[Mount]:
    """Return the mounts below the folder whose parent is the folder's own mount."""
    start = folder.rstrip("/") + "/"
    below = [mount for mount in mounts if mount.path.startswith(start)]
    own = mount_of(mounts, folder) if below else None
    return [mount_of(mounts, mount.path) or mount for mount in below if own and mount.parent == own.number]
