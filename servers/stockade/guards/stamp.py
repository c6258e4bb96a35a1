"""Noticing that a file has changed, without reading it."""

import os

Stamp = tuple[int, int, int] | None

SETTLED_NS = 2 * 10**9  # a file system's clock may be this coarse, so a newer change could hide behind the same time


def stamp(path: str, *, follow: bool = True) -> Stamp:
    """Return a file's inode, size and change time, or None if it is missing.

    Unlike the modification time, the change time cannot be set back.
    """
    try:
        status = os.stat(path, follow_symlinks=follow)
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def unchanged(stamps: dict[str, Stamp]) -> bool:
    """Whether every path still has its stamp. The stamps must have been taken without following links."""
    return all(stamp(path, follow=False) == old for path, old in stamps.items())
