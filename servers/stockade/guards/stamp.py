"""Noticing that a file has changed, without reading it."""

import os

Stamp = tuple[int, int, int] | None


def stamp(path: str) -> Stamp:
    """None for a file that is not there. Unlike the modification time, the change time cannot be set back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns
