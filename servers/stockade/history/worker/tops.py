"""Where a holder must lie. Nothing can be renamed from one mount to another, or from one Btrfs subvolume to another."""

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

from stockade.history.worker import disk
from stockade.history.worker.entries import Entry, is_folder
from stockade.history.worker.stage import is_covered
from stockade_policy.paths import upwards


class Tops:
    def __init__(self, entries: Iterable[Entry], roots: Iterable[str]) -> None:
        """Each of the `roots` counts as a top too."""
        self._known = disk.mount_points().union(roots)
        self._swapped = {entry.path for entry in entries if is_folder(entry.before) != is_folder(entry.after)}
        self._is_top = cache(self._decide)

    def of_folder(self, folder: str) -> str:
        """The highest folder to which what lies in this one can be renamed."""
        return next(filter(self._is_top, upwards(folder)))

    def _decide(self, folder: str) -> bool:
        """A subvolume that goes as a whole moves like any other folder."""
        return folder in self._known or (not is_covered(folder, self._swapped) and _is_set_apart(folder))


def _is_set_apart(folder: str) -> bool:
    """Whether it starts a device, or lies in another user's folder that takes no holder."""
    above = os.path.dirname(folder)
    with suppress(OSError):
        outer = os.lstat(above)
        is_closed = outer.st_uid != os.geteuid() and not os.access(above, os.W_OK)
        return os.lstat(folder).st_dev != outer.st_dev or (is_closed and os.access(folder, os.W_OK))
    return False
